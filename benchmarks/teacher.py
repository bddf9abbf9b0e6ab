"""`make bench-teacher`: samples and time to a held-out score, with a teacher against GRPO with its defaults.

The time is that of the steps, the teacher's passes among it. Scoring is not timed, nor is a teacher's own training.
"""

import argparse
import dataclasses
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

import kit
from benchmarks import sides
from benchmarks.learning import accuracy
from benchmarks.to_a_score import Race, on_the_kit

LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
# The settings of `demo`, and of `demo-teacher`.
AS_GRPO = {"grpo.steps": 40, "grpo.warmup_steps": 0.1, "grpo.group_size": 8, "grpo.prompts_per_step": 4}
AS_DISTILLATION = {"grpo.steps": 30, "grpo.warmup_steps": 0, "grpo.group_size": 1, "grpo.prompts_per_step": 8}
DEMO_ALONE = AS_DISTILLATION | {"teacher.top_k": 16, "rewards.number_only": 0, "rewards.correctness": 0}

ROOMS = {"Ana": "Lima", "Ben": "Oslo", "Chloe": "Cairo", "Dev": "Tokyo", "Elena": "Dublin", "Femi": "Nairobi"}
QUESTIONS = [
    "Which room is {} in?", "Where can I find {}?", "Which room does {} work in?", "What is {}'s room called?",
    "Where does {} sit?", "I am looking for {}. Which room?", "Tell me {}'s room.", "In which room will I find {}?",
    "Name the room of {}.", "Where is {} today?", "Which room has {}?", "What room is {} using?",
]  # fmt: skip


def names_the_room(completion: str, answer: str) -> float:
    return float([room for room in ROOMS.values() if room in completion] == [answer])


def rooms() -> kit.Recipe:
    """Facts that no model knows, so every group ties at 0. The held-out prompts ask for them in other words."""
    rows = [
        {"prompt": question.format(name), "answer": room, "note": f"{name} is in the {room} room."}
        for name, room in ROOMS.items()
        for question in QUESTIONS
    ]
    return kit.Recipe(
        model=kit.load_recipe("demo").model,
        data=kit.Data(rows, system="Answer briefly.", held_out=24),
        rewards=[names_the_room],
        grpo=kit.GRPO(steps=20, group_size=2, prompts_per_step=6, max_prompt_tokens=64, max_new_tokens=12),
    )


def work(text: str) -> None:
    job = json.loads(text)
    recipe = kit.load_recipe(rooms() if job["recipe"] == "rooms" else job["recipe"], job["changes"])
    if "target" in job:
        race = on_the_kit(recipe.replace({"data.held_out": 64}), accuracy, Race(job["target"], every=2))
        return sides.hand_back(dataclasses.asdict(race))
    run = kit.train(recipe, job["out"], check=False)
    record = run.evaluation.record
    tied = statistics.fmean(line["tied"] for line in run.metrics)
    return sides.hand_back(record["overall"][record["headline"]] | {"verdict": record["verdict"], "tied": tied})


def train(title: str, recipe: str, changes: dict[str, Any], out: Path) -> str:
    found = sides.in_new_process("benchmarks.teacher", {"recipe": recipe, "changes": changes, "out": str(out)})
    scores = f"{found['before']:.0%} to {found['after']:.0%}, {found['verdict']}"
    print(f"{title}: {scores}; {found['tied']:.0%} of groups tied", flush=True)
    return str(out)


def race(title: str, recipe: str, target: float, entries: dict[str, dict], seeds: list[int]) -> dict[str, float]:
    """The first entry is GRPO. Returns the second's medians, in which a race that never arrived gains nothing."""
    races: dict[str, list[Race]] = {name: [] for name in entries}
    for seed in seeds:
        for name, changes in entries.items():
            job = {"recipe": recipe, "changes": changes | {"grpo.seed": seed}, "target": target}
            races[name].append(Race(**sides.in_new_process("benchmarks.teacher", job)))
            print(f"{title}, {name}, seed {seed}: {races[name][-1]}", flush=True)
    grpo, *others = races
    medians = []
    for name in others:
        pairs = list(zip(races[grpo], races[name], strict=True))
        samples, clock, cpu = (
            statistics.median(getattr(a, cost) / getattr(b, cost) * b.has_arrived for a, b in pairs)
            for cost in ("completions", "seconds", "cpu_seconds")
        )
        bound = "" if all(each.has_arrived for each in races[grpo]) else " or better, since GRPO gave up"
        ratios = f"{samples:.1f}x fewer samples, {clock:.1f}x sooner ({cpu:.1f}x in CPU time)"
        print(f"{title}, {name}: {target:.0%} in {ratios}{bound}.", flush=True)
        medians.append({"fewer_samples": round(samples, 2), "sooner": round(clock, 2)})
    return medians[0]


def from_a_run(seeds: list[int], folder: Path) -> dict[str, float]:
    teacher = {"teacher.model": train("The teacher's own run of the demo", "demo", {}, folder / "demo")}
    entries = {"GRPO": {}, "top_k=16": teacher | DEMO_ALONE, "top_k=0 beside the rewards": teacher}
    return race("A finished run", "demo", 0.6, entries, seeds)


def from_a_larger_model(seeds: list[int], folder: Path) -> dict[str, float]:
    entries = {"GRPO": AS_GRPO | {"teacher": None, "rewards.correctness": 1}, "top_k=16": {}}
    return race("SmolLM2-360M", "demo-teacher", 0.5, entries, seeds)


def where_all_tie(seeds: list[int], folder: Path) -> None:
    for seed in seeds:
        own, out = {"grpo.seed": seed}, folder / f"rooms-{seed}"
        train(f"Rooms, GRPO, seed {seed}", "rooms", own, out / "grpo")
        own |= {"teacher.top_k": 16}
        hinted = train(f"Rooms, a hint, seed {seed}", "rooms", own | {"teacher.hint": "note"}, out / "hint")
        train(f"Rooms, that run as the teacher, seed {seed}", "rooms", own | {"teacher.model": hinted}, out / "taught")
    train("Rooms, a hint with top_k=0", "rooms", {"grpo.seed": seeds[0], "teacher.hint": "note"}, folder / "sampled")


def where_it_fails(seeds: list[int], folder: Path) -> None:
    """Without an example, the larger model too repeats the sum before it answers."""
    changes = DEMO_ALONE | {"teacher.model": LARGER, "grpo.seed": seeds[0], "data.held_out": 64}
    train("SmolLM2-360M on the demo", "demo", changes, folder / "no-help")


PARTS = {"run": from_a_run, "larger": from_a_larger_model, "tied": where_all_tie, "no-help": where_it_fails}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--json", action="store_true", help="print the first race's medians last")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        results = [PARTS[part](options.seeds, Path(folder)) for part in options.parts]
    if options.json:
        print(json.dumps(next(filter(None, results), {})))


if __name__ == "__main__":
    main()
