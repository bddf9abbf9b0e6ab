"""The plan's hours, and how full it keeps the sampler."""

import pytest

import kit
from kit.core.shape import Shape
from kit.planning.speeds import Timing, speed_of
from kit.support.gpu import GPU, GPUS

LLAMA_3B = Shape(3072, 8192, 28, 24, 8, 128, 128_256, tied=True)
GPT_OSS = Shape(2880, 2880, 24, 64, 8, 64, 201_088, tied=False, experts=32, experts_per_token=4)
# The saved outputs of unslothai/notebooks: the shape, bits, GPU, whether vLLM sampled, sampler calls in a step,
# completions in a call, their mean length and its limit, and seconds a step by the progress bar.
NOTEBOOKS = {
    "Phi-4": (Shape(5120, 17920, 40, 40, 10, 128, 100_352, tied=False), 4, "t4", True, 1, 6, 195, 200, 95.3),
    "Qwen2.5-3B": (Shape(2048, 11008, 36, 16, 2, 128, 151_936, tied=True), 4, "t4", True, 1, 8, 175, 200, 24.1),
    "Llama-3.1-8B": (Shape(4096, 14336, 32, 32, 8, 128, 128_256, tied=False), 4, "t4", True, 1, 6, 180, 768, 54.7),
    "Llama-3.2-3B": (LLAMA_3B, 16, "t4", True, 4, 4, 205, 1760, 50.1),
    "Llama-3.2-3B on an A100": (LLAMA_3B, 16, "a100-40", True, 4, 8, 210, 1760, 18.5),
    "Qwen3-4B": (Shape(2560, 9728, 36, 32, 8, 128, 151_936, tied=True), 16, "t4", True, 1, 4, 1650, 1846, 104.9),
    "Mistral-7B": (Shape(4096, 14336, 32, 32, 8, 128, 32_768, tied=False), 4, "4090", True, 1, 6, 275, 768, 10.2),
    "Gemma-3-1B": (Shape(1152, 6912, 26, 4, 1, 256, 262_144, tied=True), 16, "t4", False, 1, 4, 505, 768, 66),
    "gpt-oss-20b": (GPT_OSS, 4, "t4", False, 1, 2, 415, 586, 347),
}


@pytest.fixture
def unpacking(monkeypatch):
    """The factors were fitted to the notebooks with every 4-bit matrix unpacked."""
    monkeypatch.setattr("kit.planning.speeds._FUSED_ROWS", {True: 1, False: 1})


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_the_range_holds_the_step_time_of_a_saved_notebook(name, unpacking):
    shape, bits, gpu, with_vllm, calls, sequences, mean, limit, seconds = NOTEBOOKS[name]

    def step(at_best):
        timing = Timing(GPUS[gpu], shape, bits == 4, with_vllm, at_best)
        longest, prompt = min(1.5 * mean, limit), 110  # neither was logged
        decoding = longest * timing.of_iteration(sequences, prompt + mean / 2)
        return calls * (decoding + timing.of_passes(4 * sequences * (prompt + mean)))

    print(f"{name}: {step(True):.0f} to {step(False):.0f} s, against {seconds}")
    assert step(True) < seconds < step(False)
    assert step(False) < 5 * step(True) or not with_vllm


@pytest.mark.parametrize(("name", "bandwidth"), [
    ("Tesla T4", 320), ("NVIDIA L4", 300), ("NVIDIA L40S", 864), ("NVIDIA A10G", 600), ("NVIDIA A100-SXM4-40GB", 1555),
    ("NVIDIA A100 80GB PCIe", 1935), ("NVIDIA H100 80GB HBM3", 3350), ("NVIDIA RTX A4000", None),
    ("NVIDIA GeForce RTX 4090 Laptop GPU", None), ("NVIDIA T400", None),
])  # fmt: skip
def test_a_gpu_is_known_by_its_drivers_name_for_it(name, bandwidth):
    speed = speed_of(GPU(name, 16))
    assert (speed and speed.bandwidth) == bandwidth


def plan(name, gpu, **changes):
    return kit.plan(kit.load_recipe(name, {f"grpo.{field}": value for field, value in changes.items()}), gpu=gpu)


def test_hours_follow_the_work_and_the_gpu(unpacking):
    def hours(*arguments, **changes):
        return plan(*arguments, **{"steps_per_sample": 1} | changes).as_json()["hours"]

    low, high = hours("phi4-aha", "t4")
    assert 4 < low < 250 * 95.3 * 512 / 200 / 3600 < high < 34  # Unsloth's saved run, with 512 tokens for its 200
    assert all(a < b / 2 for a, b in zip(hours("phi4-aha", "4090"), (low, high), strict=True))
    assert 1.7 * high < hours("phi4-aha", "t4", steps=500)[1] < 2 * high
    assert hours("qwen-gsm8k", "4090", steps_per_sample=4)[0] < 0.7 * hours("qwen-gsm8k", "4090")[0]
    assert kit.plan("demo").as_json()["hours"] is None


def test_the_plan_estimates_the_steps_that_hours_buy_and_warns_where_they_hold_none():
    by_hours = plan("phi4-aha", "t4", hours=10)
    most, fewest = by_hours.as_json()["steps"]
    for place, steps in enumerate([most, fewest]):
        assert (
            plan("phi4-aha", "t4", steps=steps).hours[place]
            <= 10
            < plan("phi4-aha", "t4", steps=steps + 1).hours[place]
        )
    assert f"buys {fewest:,} to {most:,} steps" in str(by_hours) and not by_hours.why_short_of_time
    assert "cannot hold the evaluations" in " ".join(str(plan("phi4-aha", "t4", hours=0.01)).split())


def test_the_plan_says_that_it_estimates_and_when_16_bits_are_faster():
    on_a_t4, with_room = str(plan("phi4-aha", "t4")), str(plan("phi4-aha", "a100-80"))
    assert "an estimate" in on_a_t4 and "model.bits=16" not in on_a_t4
    assert "--set model.bits=16" in with_room
    assert "speed is not known" in str(kit.plan("phi4-aha", vram=24))


def test_a_t4_fuses_few_rows_of_4_bits_and_pays_for_attention_under_vllm():
    def seconds(gpu, rows, in_4_bits=True, with_vllm=True, length=0):
        return Timing(GPUS[gpu], LLAMA_3B, in_4_bits, with_vllm, at_best=True).of_iteration(rows, length)

    def of_the_cache(gpu, with_vllm):
        return seconds(gpu, 8, with_vllm=with_vllm, length=1000) - seconds(gpu, 8, with_vllm=with_vllm)

    assert seconds("t4", 8) < seconds("t4", 8, in_4_bits=False) < seconds("t4", 128) == seconds("t4", 256)
    assert of_the_cache("t4", True) > 1.5 * of_the_cache("t4", False)
    assert of_the_cache("4090", True) == pytest.approx(of_the_cache("4090", False))


@pytest.mark.parametrize("prompts", [1, 16, 20])
def test_a_round_and_an_evaluation_are_one_wave_where_the_cache_holds_them(prompts):
    found = plan("qwen-gsm8k", "4090", prompts_per_step=prompts).as_json()
    assert found["max_sequences"] >= max(16 * prompts, 128)
    assert found["max_sequences"] != 256  # which Unsloth takes to mean that none was given


def test_screening_has_room_beside_the_round():
    assert plan("qwen-gsm8k-fast", "4090").as_json()["max_sequences"] > 1.5 * 320
