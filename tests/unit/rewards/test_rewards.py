import json
import math
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import kit
from kit import rewards
from kit.rendering.tags import without_thinking
from kit.rewards.builtin.text_metrics import tokens_of
from tests.support import tiny

GOOD = "<reasoning>\nOne.\nTwo.\n</reasoning>\n<answer>\n7\n</answer>"
AHA = GOOD.replace("Two.", "Aha, two.") + "\n<aha>\nNo no no, this is my real answer:\n7\n</aha>"
ALL = [
    rewards.correctness(), rewards.correctness(lenient=True), rewards.integer(), rewards.strict_format(),
    rewards.soft_format(), rewards.tag_count(), rewards.aha(), rewards.cosine(10), rewards.repetition(),
    rewards.overlong(10), rewards.rouge([1, 2, "L"]), rewards.length_similarity(),
]  # fmt: skip
PIECES = ["<answer>", "</answer>", "<reasoning>", "</reasoning>", "<aha>", "aha ", "\\boxed{", "}", "{", "####",
          "\n", " ", "9", "1,", ".", "/", "e9", "-", "\\frac", "=",
          "*", "\0", "\ud800", "²", "٣", "ﷺ", "好"]  # fmt: skip


def one(reward, text, gold="7", tokens=1):
    return reward(prompts=["q"], completions=[text], completion_ids=[[0] * tokens], answer=[gold])[0]


@pytest.mark.parametrize(("text", "strict", "soft", "count"), [
    (GOOD, 1, 1, 1),
    (f"\n{GOOD}\n", 1, 1, 1),
    (GOOD.replace("\n", "\r\n"), 1, 1, 1),
    ("<reasoning>a</reasoning><answer>7</answer>", 1, 1, 1),
    (f"Sure!\n{GOOD}", 0, 1, 1),
    (GOOD + "\nBye.", 0, 1, 0.996),
    (GOOD + "x" * 9999, 0, 1, 0.9),
    (GOOD + "<answer>8</answer>", 0, 1, 0.5),
    ("<reasoning>a</reasoning> so <answer>7</answer>", 0, 1, 1),
    ("<answer>7</answer><reasoning>a</reasoning>", 0, 0, 0.976),
    ("<reasoning>a<answer>7</reasoning></answer>", 0, 0, 1),
    ("<reasoning>a</reasoning><answer>7", 0, 0, 0.75),
    ("<reasoning></reasoning><answer> </answer>", 0, 0, 1),
    (rewards.Layout().template, 0, 0, 1),
    ("", 0, 0, 0),
])  # fmt: skip
def test_formats(text, strict, soft, count):
    found = [one(make(), text) for make in (rewards.strict_format, rewards.soft_format, rewards.tag_count)]
    assert found == pytest.approx([strict, soft, count])


THOUGHTS = [
    "<think>{}</think>", "{}</think>", "<think>a</think>{}</think>", "<think>[/THINK]{}</think>", "[THINK]{}[/THINK]",
    "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>",
    "{}<|end|><|start|>assistant<|channel|>final <|constrain|>json<|message|>",
    "<|channel>thought\n{}<channel|>", "<seed:think>{}</seed:think>", "◁think▷{}◁/think▷",
    "<|START_THINKING|>{}<|END_THINKING|><|START_RESPONSE|>", "<reasoning>{}</reasoning>",
]  # fmt: skip


@pytest.mark.parametrize("thought", THOUGHTS)
def test_rewards_that_read_the_answer_are_blind_to_drafts(thought):
    readers = [rewards.correctness(), rewards.correctness(lenient=True), rewards.integer(), rewards.cosine(10)]
    for reward in (*readers, rewards.rouge(), rewards.length_similarity()):
        for draft in ("\\boxed{7}", "<answer>7</answer>", "<answer>8.5 or so</answer>"):
            for said in ("<answer>7</answer>", "\\boxed{7}", "It is hard to say.", ""):
                assert one(reward, thought.format(draft) + said) == one(reward, said)


@pytest.mark.parametrize(("text", "said"), [
    (" No thinking.\n", " No thinking.\n"),
    ("1<think>a</think>2<think>b", "1\n2"),
    ("[THINK]<answer>7</answer>", ""),
    ("<|channel|>analysis<|message|>7", ""),
    ("<|channel|>analysis<|message|>7<|end|><|start|>assistant", ""),
    ("<|channel|>final<|message|>7<|return|>", "7"),
    ("7<|end|>", "7"),
    ("<reasoning>\\boxed{7}, but", ""),
    ("<reasoning>\\boxed{8}<answer>7</answer>", "<answer>7</answer>"),
])  # fmt: skip
def test_without_thinking(text, said):
    assert without_thinking(text) == said


def test_aha():
    texts = [
        AHA,
        AHA.replace("Aha", "AHA"),
        AHA.replace("Aha", "Sahara"),
        AHA + " aha",
        "aha aha aha",
        "aha <aha></aha>",
        AHA + "<aha>",
    ]
    assert [one(rewards.aha(), text) for text in texts] == [1, 1, 0, 0, 0, 0, 0]


def test_length_and_repetition():
    cosine = rewards.cosine(100)
    assert [one(cosine, GOOD, tokens=n) for n in (0, 50, 100, 300)] == pytest.approx([1, 0.75, 0.5, 0.5])
    assert [one(cosine, GOOD, "8", n) for n in (0, 50, 100)] == pytest.approx([-0.5, -0.25, 0])
    assert one(cosine, GOOD, "") is None
    assert [one(rewards.overlong(100, ramp=20), "", tokens=n) for n in (80, 90, 100, 200)] == [0, -0.5, -1, -1]
    assert [one(rewards.repetition(), text) for text in ("x Y x y X y", "x y", "好好好好好好")] == [-0.5, 0, -0.75]
    assert [one(rewards.length_similarity(), text, "a b c d") for text in ("w x", "w " * 8, "")] == [0.5, 0.5, 0]


@pytest.mark.parametrize("text", ["今天天气很好", "สวัสดีครับ", "Привет, мир", "नमस्ते दुनिया", "مرحبا بالعالم", "안녕 세상"])
def test_rouge_in_any_script(text):
    assert one(rewards.rouge([1, 2, "L"]), text, text) == 1
    assert 0 < one(rewards.rouge(), text[: len(text) // 2 + 2] + " x", text) < 1


@given(*[st.lists(st.sampled_from("abcde"), min_size=1, max_size=90).map(" ".join)] * 2, st.sampled_from("12L"))
def test_rouge_agrees_with_rouge_score(reply, gold, kind):
    from rouge_score.rouge_scorer import RougeScorer

    expected = RougeScorer([f"rouge{kind}"]).score(gold, reply)[f"rouge{kind}"].fmeasure
    assert one(rewards.rouge(kind), reply, gold) == pytest.approx(expected)
    assert tokens_of(reply) == reply.split()


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=25).map("".join), st.booleans())
def test_no_text_makes_a_reward_raise(text, in_block):
    for reward in ALL:
        for reply, gold in ((f"<answer>{text}</answer>" if in_block else text, "7"), (GOOD, text)):
            value = one(reward, reply, gold)
            assert value is None or math.isfinite(value)


@pytest.mark.slow
def test_huge_replies_are_scored():
    """A million characters of each: anything quadratic would take hours, and the time-out only ends the wait."""
    program = """
import random
from tests.unit.rewards.test_rewards import ALL, PIECES, one
pick = random.Random(0)
thoughts = ["<think>", "<think></think>", "<reasoning><answer>", "<|channel|>analysis", "<|channel|>final"]
units = [*PIECES[:13], *thoughts, *("".join(pick.choices(PIECES, k=4)) for _ in range(5))]
print(sum(one(reward, unit * (10**6 // len(unit))) is not None for unit in units for reward in ALL) // len(ALL))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=300)
    assert done.stdout.split() == ["23"], done.stderr


@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=5).map("".join))
def test_format_checks_scan_a_reply_a_bounded_number_of_times(unit):
    class Metered(str):
        scanned = 0

        def find(self, word, start):
            at = super().find(word, start)
            self.scanned += (len(self) if at < 0 else at) - start
            return at

        def rfind(self, word, start, end):
            self.scanned += end - start
            return super().rfind(word, start, end)

    from kit.rewards.base import Batch

    for reward in (rewards.strict_format(), rewards.soft_format(), rewards.aha(), rewards.integer()):
        text = Metered(unit * 300)
        reward.score(Batch([""], [text]))
        assert text.scanned <= 6 * len(text)


def test_a_tag_that_the_prompt_opens_counts():
    strict, rest = rewards.strict_format(["think", "answer"]), "sum</think><answer>7</answer>"
    assert strict(prompts=["<|assistant|><think>\n", "<|assistant|>"], completions=[rest, rest]) == [1, 0]
    parsed = [{"role": "assistant", "reasoning_content": "sum", "content": "<answer>7</answer>"}]
    assert strict(prompts=[[{"role": "user", "content": "use <think>"}]], completions=[parsed]) == [1]


def test_the_gate_holds_back_pay_and_not_penalties():
    gated = rewards.gate(rewards.cosine(10), when=rewards.strict_format())
    assert [
        one(gated, *case, tokens=0) for case in [(GOOD, "7"), ("x" + GOOD, "7"), ("x" + GOOD, "8"), (GOOD, "")]
    ] == [1, 0, -0.5, None]
    assert one(rewards.gate(lambda completion: 3, when=lambda answer, completion: answer == "7"), "x") == 3


def test_each_bundle_pays_in_full_for_the_reply_that_its_prompt_asks_for():
    weights = {"format": [0.5] * 3, "aha": [0.5] * 3, "correctness": [0.5] * 4 + [2], "r1": [1] * 4}
    for name, expected in weights.items():
        bundle = getattr(rewards.bundles, name)()
        reply = bundle.layout.reply("One.\nTwo.", "7")
        assert bundle.weights == expected
        assert [one(f, reply, tokens=0) for f in bundle.functions] == [
            f.__name__ != "repetition" for f in bundle.functions
        ]
    assert '"aha" exactly once' in rewards.bundles.aha().layout.system_prompt


@pytest.mark.parametrize(("make", "message"), [
    (lambda: rewards.strict_format(["<think>"]), "bare names"),
    (lambda: rewards.rouge("3"), "kinds"),
    (lambda: rewards.Bundle([rewards.correctness]), r"write correctness\(\)"),
    (lambda: rewards.Bundle([(len, float("nan"))]), "finite"),
    (lambda: rewards.bundles.aha() + rewards.bundles.r1(), "different layouts"),
    (lambda: rewards.cosine(5)(completions=["a"], answer=["1"]), "completion_ids"),
])  # fmt: skip
def test_misuse(make, message):
    with pytest.raises(kit.KitError, match=message):
        make()


def test_they_work_in_a_plain_grpo_trainer(model, trained):
    import datasets
    import trl

    rows = datasets.Dataset.from_list([{"prompt": [{"role": "user", "content": "1 + 1"}], "answer": "2"}] * 2)
    args = trl.GRPOConfig(
        "out",
        max_steps=1,
        per_device_train_batch_size=2,
        num_generations=2,
        max_completion_length=4,
        bf16=False,
        logging_steps=1,
    )
    trainer = trl.GRPOTrainer(model, ALL[1:], args, rows)
    trainer.train()
    assert {f"rewards/{reward.__name__}/mean" for reward in ALL} <= trainer.state.log_history[0].keys()


@pytest.mark.torch
def test_score_repeats_a_runs_rewards(recipe):
    recipe = recipe.replace(rewards=[rewards.overlong(8, ramp=8), lambda completion, tied: len(completion) + tied])
    run = kit.train(recipe, "run", check=False)
    assert [row["rewards"] for row in kit.score(recipe, run).rows] == [
        line["rewards"] for line in tiny.lines(run, "rollouts")
    ]


def test_score_reads_a_file(cli):
    file = tiny.data_file([{"Completion": GOOD, "Answer": gold} for gold in ("7", "8", "")])
    result = json.loads(cli("score", "qwen-gsm8k", file, "--json").out)
    assert [row["rewards"]["correctness"] for row in result["rows"]] == [1, 0, None]
    assert [row["reward"] for row in result["rows"]] == [4, 2, 2]
