"""For `kit compare`: which runs are seeds of one setting, and how the settings stand."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kit.evaluation import ranking
from kit.evaluation.halves import Prompt, picks
from kit.evaluation.ranking import Scores
from kit.evaluation.selection import ranked
from kit.recipe.labels import label_of
from kit.runs.folder import Record, RunFolder
from kit.runs.snapshot import comparable, differing_paths
from kit.support.strict_json import to_json

_NOT_A_SETTING = {
    "file", "grpo.seed", "grpo.save_every", "grpo.save_minutes", "grpo.keep_checkpoints", "grpo.report_to",
    "grpo.run_name",
}  # fmt: skip
_MOST_IN_A_LABEL = 4


@dataclass(eq=False)
class _Group:
    identity: str
    recipe: Record
    """By dotted path."""
    runs: dict[int, RunFolder] = field(default_factory=dict)
    """By seed."""
    scores: list[Scores] = field(default_factory=list)
    headline: str | None = None
    rewards: ranking.Rewards = field(default_factory=dict)


def groups_of(runs: Sequence[RunFolder], recipes: Sequence[Record]) -> list[Record]:
    """Seed groups, from the best down, as in `kit compare --json`. `recipes` are the runs', by dotted path."""
    groups = _grouped(runs, recipes)
    for group in groups:
        _score(group)
    rivals = _most_that_compare([group for group in groups if group.scores])
    settings = {place: group.scores for place, group in enumerate(rivals)}
    differing = differing_paths([group.recipe for group in groups])
    ranking = rank(settings) if len(rivals) > 1 else {}
    order = [rivals[place] for place in ranking] or rivals[:1]
    records = []
    for group in [*order, *(group for group in groups if group not in order)]:
        standing = ranking[rivals.index(group)] if ranking and group in order else _alone(group.scores)
        records.append(
            {
                "settings": {path: group.recipe.get(path) for path in differing},
                "runs": [str(run.path) for run in group.runs.values()],
                "seeds": len(group.scores),
                "measure": group.headline,
                "is_ranked": bool(ranking) and group in order,
                "is_best": bool(ranking) and group is order[0],
                "is_optimistic": any(scores.picked_on == "all" for scores in group.scores),
            }
            | standing
        )
    return [{"label": label} | record for label, record in zip(_labels(records), records, strict=True)]


def rank(settings: Mapping[int, Sequence[Scores]]) -> dict[int, Record]:
    """Order settings on the picking half of their prompts, and measure each one's gain and lead on the other."""
    prompts = ranking.shared_prompts(scores for seeds in settings.values() for scores in seeds)
    reporting = [prompt for prompt in prompts if not picks(prompt)]
    order = list(ranked(settings, list(filter(picks, prompts)))) if reporting else []
    records = {place: _standing(settings[place], reporting) for place in order}
    for place in order[1:]:
        records[place]["against_best"] = ranking.lead_over(settings[order[0]], settings[place], reporting)
    return records


def _alone(seeds: Sequence[Scores]) -> Record:
    is_picked = any(scores.picked_on == "half" for scores in seeds)
    return _standing(seeds, [each for each in ranking.shared_prompts(seeds) if not (is_picked and picks(each))])


def _standing(seeds: Sequence[Scores], prompts: Sequence[Prompt]) -> Record:
    result = ranking.gain_over_seeds(seeds, prompts)
    return {"n": ranking.lined_up(seeds, prompts).size if result else 0, "result": result, "against_best": None}


def _grouped(runs: Sequence[RunFolder], recipes: Sequence[Record]) -> list[_Group]:
    """Group runs by setting. A repeated seed may hide a change that no record shows, so it starts a new group."""
    groups: list[_Group] = []
    for run, recipe in {run.path.resolve(): (run, recipe) for run, recipe in zip(runs, recipes, strict=True)}.values():
        info, seed = run.info(), recipe["grpo.seed"]
        settings = {path: value for path, value in recipe.items() if path not in _NOT_A_SETTING}
        values = sorted((path, comparable(value)) for path, value in settings.items())
        identity = to_json([values, info.data_fingerprint, info.parent and info.parent.as_json()])
        group = next((each for each in groups if each.identity == identity and seed not in each.runs), None)
        if group is None:
            groups.append(group := _Group(identity, settings))
        group.runs[seed] = run
    return groups


def _score(group: _Group) -> None:
    for run in group.runs.values():
        metric, headline = ranking.measure_of(run)
        if headline and run.evaluation() and (scores := ranking.scores_of(run, metric)):
            group.scores.append(scores)
            group.headline = headline
            group.rewards = ranking.rewards_behind(metric, headline, run.info().recipe.rewards)


def _most_that_compare(groups: Sequence[_Group]) -> list[_Group]:
    """The largest set with one measure, and mostly the same prompts."""
    sets: list[list[_Group]] = []
    for group in (group for group in groups if not ranking.is_relative(group.rewards)):
        if found := next((each for each in sets if _compares(each[0], group)), None):
            found.append(group)
        else:
            sets.append([group])
    return max(sets, key=len, default=[])


def _compares(one: _Group, other: _Group) -> bool:
    both = [*one.scores, *other.scores]
    has_same_prompts = 2 * len(ranking.shared_prompts(both)) >= max(len(scores.after) for scores in both)
    return one.headline == other.headline and has_same_prompts and ranking.are_alike(one.rewards, other.rewards)


def _labels(records: Sequence[dict[str, Any]]) -> list[str]:
    """The settings that differ; or the first run's name, where they are too many or tell nothing apart."""
    labels = [label_of(record["settings"]) if len(record["settings"]) <= _MOST_IN_A_LABEL else "" for record in records]
    counts = Counter(labels)
    named = zip(labels, records, strict=True)
    return [label if label and counts[label] == 1 else record["runs"][0] for label, record in named]
