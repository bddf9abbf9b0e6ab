"""`grpo.select="learnable"`, and the counts of sampling's work, on the scripted backend."""

import decimal
from collections import Counter

import pytest

import kit
from kit.runs.folder import RunFolder
from kit.support.errors import Interrupted
from tests import scripted
from tests.support import tiny
from tests.support.marks import slow, slow_but

pytestmark = pytest.mark.usefixtures("no_charts")
ROWS = [{"prompt": f"Question {i}", "kind": ["varies", "right", "wrong", "wrong"][i % 4]} for i in range(40)]
LEARNABLE = {"grpo.select": "learnable"}


def score_of(ids, kind):
    return {"right": 1.0, "wrong": 0.0, "varies": float(ids[0] % 2)}[kind]


def by_kind(completion_ids, kind, **_):
    return list(map(score_of, completion_ids, kind))


@pytest.fixture
def script(monkeypatch):
    return scripted.install(monkeypatch)


@pytest.fixture
def train(recipe, script):
    def run(changes, out="run", rows=ROWS):
        usual = {"data": kit.Data(rows, held_out=0), "rewards": [by_kind], "grpo.steps": 30}
        usual |= {"grpo.group_size": 16, "grpo.prompts_per_step": 2}
        return kit.train(recipe.replace(usual | changes), out, resume=True, check=False)

    return run


def total(run, key):
    return sum(line[key] for line in run.metrics)


def trained_on(step):
    return [episode for episodes, _ in step for episode in episodes]


def test_every_step_gets_whole_groups_that_vary_for_a_third_of_the_sampling(train, script):
    run = train(LEARNABLE)
    sizes = Counter((line["step"], line["group"]) for line in tiny.lines(run, "rollouts"))
    assert list(sizes.values()) == [16] * 60 and total(run, "tied") == 0
    assert total(run, "sampled_completions") == sum(request.copies for call in script.requests for request in call)
    assert 30 < total(run, "sampler_calls") == len(script.requests) < 38
    assert any({request.copies for request in call} == {12, 4} for call in script.requests)

    uniform = train({"grpo.steps": 120}, "uniform")
    assert sum(round(2 * (1 - line["tied"])) for line in uniform.metrics) == 60
    assert total(run, "sampled_completions") < 0.4 * total(uniform, "sampled_completions")


SMALL = {
    "fewer than a step": ([ROWS[0], ROWS[4]], 2),
    "few that vary": (ROWS[:12], 3),
    "twins": ([row | {"id": n} for n in range(3) for row in ROWS[:20:4]], 4),
}


@pytest.mark.parametrize("data", SMALL)
def test_no_step_has_a_prompt_twice(train, script, data):
    rows, most = SMALL[data]
    changes = LEARNABLE | {"grpo.steps": 6, "grpo.prompts_per_step": 4, "grpo.steps_per_sample": 2}
    lines = tiny.lines(train(changes, "unbroken", rows), "rollouts")
    groups = {(line["step"], line["group"]): str(line["prompt"]) for line in lines}
    steps = [[prompt for (step, _), prompt in groups.items() if step == n] for n in range(1, 7)]
    assert all(0 < len(set(prompts)) == len(prompts) for prompts in steps) and max(map(len, steps)) == most
    assert len(script.requests) < 40

    script.interrupts_at = len(script.backwards) + 3
    with pytest.raises(Interrupted):
        train(changes, rows=rows)
    assert tiny.lines(train(changes, rows=rows), "rollouts") == lines


@pytest.mark.slow
def test_a_prompt_that_tied_rests_and_is_tried_again(train, script):
    train(LEARNABLE | {"grpo.steps": 60})
    screened = Counter(tuple(r.token_ids) for call in script.requests for r in call if r.copies == 4)
    finished = {tuple(r.token_ids) for call in script.requests for r in call if r.copies == 12}
    tied = [count for prompt, count in screened.items() if prompt not in finished]
    assert len(finished) == 10 and len(tied) == 30
    assert 2 <= min(tied) <= max(tied) <= 4 < min(screened[prompt] for prompt in finished)


@pytest.mark.parametrize("steps_per_sample", [1, 2])
def test_each_episode_has_the_age_of_the_policy_that_sampled_it(train, script, monkeypatch, steps_per_sample):
    sample = scripted.Sampler.sample

    def stamped(sampler, request):
        made = sample(sampler, request)
        return made._replace(log_probs=[sampler.policy.weight] * len(made.ids))

    monkeypatch.setattr(scripted.Sampler, "sample", stamped)
    train(LEARNABLE | {"grpo.steps": 8, "grpo.steps_per_sample": steps_per_sample})
    batches = [trained_on(step) for step in script.backwards]
    mixed = [batch for batch in batches if len({episode.sampler_log_probs[0] for episode in batch}) > 1]
    assert len(mixed) > 3
    by_step = {}
    for step, batch in enumerate(batches):
        for episode in batch:
            by_step.setdefault(step - max(episode.ages, default=0), set()).update(episode.sampler_log_probs)
    assert all(len(weights) == 1 for weights in by_step.values())


def test_a_reward_that_compares_a_groups_members_sees_the_whole_group(train):
    def rank(completion_ids, prompts):
        rivals = [[ids for ids, p in zip(completion_ids, prompts, strict=True) if p == prompt] for prompt in prompts]
        return [float(sorted(group).index(ids)) for ids, group in zip(completion_ids, rivals, strict=True)]

    run = train(LEARNABLE | {"rewards": [rank], "grpo.steps": 2})
    assert sorted(line["reward"] for line in tiny.lines(run, "rollouts")[-16:]) == list(range(16))


@pytest.mark.parametrize("source", slow_but(["list", "generator", "two turns"], "list"))
@pytest.mark.parametrize("stop_after", slow_but([1, 2, 5], 5))
def test_resuming_is_exact(train, script, stop_after, source):
    def priced(completion, completion_ids, kind, price):
        assert isinstance(price, decimal.Decimal)  # which a checkpoint's JSON would not give back
        return score_of(completion_ids, kind)

    rows = [row | {"price": decimal.Decimal(1)} for row in ROWS[:16]]
    changes = LEARNABLE | {"grpo.steps": 9, "grpo.steps_per_sample": 2, "grpo.beta": 0.1, "rewards": [priced]}
    if source == "two turns":
        changes = scripted.IN_TWO_TURNS | changes
    given = (lambda: (row for _ in range(30) for row in rows)) if source == "generator" else rows
    unbroken = train(changes, "unbroken", given)
    script.interrupts_at = len(script.backwards) + stop_after
    with pytest.raises(Interrupted):
        train(changes, rows=given)
    run = train(changes, rows=given)
    assert total(run, "reward_failures") == 0
    assert tiny.weights(run) == tiny.weights(unbroken)
    assert tiny.lines(run, "rollouts") == tiny.lines(unbroken, "rollouts")


@pytest.mark.slow
def test_more_steps_go_on_as_one_longer_run_would(train):
    train(LEARNABLE | {"grpo.steps": 3})
    assert tiny.weights(train(LEARNABLE | {"grpo.steps": 6})) == tiny.weights(train(LEARNABLE | {"grpo.steps": 6}, "b"))


@pytest.mark.parametrize("rows", [ROWS[1:2], *slow([row for row in ROWS if row["kind"] != "varies"])])
def test_data_on_which_everything_ties_ends_with_a_message(train, script, rows):
    with pytest.raises(
        kit.KitError, match=r"No prompt is left to learn from.*all tied.*(harder prompts|screen_size=16)"
    ):
        train(LEARNABLE, rows=rows)
    assert len(script.requests) < 15


def test_a_run_that_has_learnt_all_there_is_ends_as_a_finished_one(train, capsys):
    def until_step_3(completion_ids, trainer_state, **_):
        return [1.0 if trainer_state.global_step >= 3 else float(ids[0] % 2) for ids in completion_ids]

    changes = LEARNABLE | {"rewards": [until_step_3], "data": kit.Data(ROWS[:6], held_out=2)}
    run = train(changes)
    assert run.status == "finished" and 3 <= len(run.metrics) < 9 and run.evaluation
    assert RunFolder(run.path).checkpoints.steps()[-1] == len(run.metrics)
    assert f"Training ended at step {len(run.metrics)} of 30. No prompt is left" in run.report().read_text()
    train(changes)
    assert "already complete: no prompt was left" in capsys.readouterr().out


def test_the_chosen_groups_rewards_pass_for_no_measure_of_the_model(train, capsys):
    run = train(LEARNABLE | {"grpo.steps": 2})
    assert "more left out" in capsys.readouterr().out
    assert "those of the groups that were kept" in run.report().read_text()
    with pytest.raises(kit.KitError, match=r"no best checkpoint.*eval\.every.*Choose from: 2, last"):
        RunFolder(run.path).weights("best")


@pytest.mark.parametrize("size", [2, 3])
def test_the_smallest_groups(train, size):
    run = train(LEARNABLE | {"grpo.group_size": size, "grpo.steps": 4})
    assert len(tiny.lines(run, "rollouts")) == 8 * size and total(run, "tied") == 0


def test_settings_that_contradict_each_other_are_refused():
    with pytest.raises(kit.KitError, match="resample_tied=0"):
        kit.GRPO(select="learnable", resample_tied=2)
    with pytest.raises(kit.KitError, match="Set it to 8 or less"):
        kit.GRPO(select="learnable", screen_size=9)
    with pytest.raises(kit.KitError, match="does nothing"):
        kit.GRPO(screen_size=4)


def test_the_counts_are_of_all_that_was_sampled_and_the_report_names_the_setting(train, script):
    script.write = lambda chat, request, copy: [5 + copy, 7, 2]
    run = train({"grpo.steps": 2, "grpo.resample_tied": 1, "data.shuffle": False})
    keys = ("sampled_completions", "sampled_tokens", "tied_tokens", "trained_tokens", "sampler_calls")
    assert [[line[key] for key in keys] for line in run.metrics] == [[48, 144, 96, 48, 2], [48, 144, 96, 48, 2]]
    page = run.report().read_text()
    assert "96 completions and 288 tokens were sampled, and 96 tokens trained on. 67% of the sampled" in page
    assert "--set grpo.select=learnable --set grpo.resample_tied=0" in page
