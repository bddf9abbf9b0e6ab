"""The block that `make gpu-check` ends with."""

from kit.commands import gpu_check
from kit.commands.gpu_check_report import Findings
from kit.planning.doctor import Doctor, Item, installed
from kit.support.errors import KitError
from kit.support.gpu import GPUS


def test_the_block_has_the_figures_and_names_what_failed_without_its_message(monkeypatch, tmp_path):
    def in_a_worker(function, model, sampler, bits, out):
        if sampler == "vllm":
            raise KitError(f"{out} refused hunter2")
        return Findings([], 0.0123, 0.0045, 2.0, 1.5, 0.25) if function is gpu_check.trial else 0.75

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(gpu_check, "doctor", lambda imports: Doctor([Item("disk", "warning", "/home/me is full")]))
    monkeypatch.setattr(gpu_check, "find_gpu", lambda: GPUS["t4"])
    monkeypatch.setattr(gpu_check, "_in_a_worker", in_a_worker)
    result = gpu_check.gpu_check("/home/me/model")
    block = " ".join(result.as_json()["bug_report"].split())
    assert not result.is_healthy and " ".join(str(result).split()).endswith(block)
    assert "transformers, 4 bits 1.23% 0.0045 2.0 / 1.5 0.25 / 0.75" in block and f"trl {installed('trl')}" in block
    assert "vllm, 4 bits: training (error)" in block and "machine: disk (warning)" in block
    assert not any(private in block for private in ("hunter2", "/home", str(tmp_path)))
