import numpy as np
from safetensors.numpy import load_file

from lunar_pilot import pipeline
from lunar_pilot.pipeline.rl import networks
from lunar_pilot.students.checkpoint import ADAPTER_WEIGHTS_FILE, open_checkpoint


def test_rl_finetune_trains_only_the_adapters_of_a_lora_student(
    sentence_dataset, tiny_base_models, tmp_path, monkeypatch
):
    monkeypatch.setattr(networks, "CLONING_STEP_COUNT", 5)
    options = {"steps": 2, "batch": 8, "backend": "torch"}
    base = tiny_base_models / "llama"
    student = pipeline.finetune(sentence_dataset, base=base, tune="lora", out=tmp_path / "lora", **options)
    counts = {"rounds": 1, "passes": 1, "flights": 1, "validation_flights": 1, "ppo_flights": 2, "env_steps": 2000}
    out = pipeline.rl_finetune(student, workers=1, out=tmp_path / "out", **counts, **options)

    tuned = out / "round-01/checkpoint"
    assert open_checkpoint(tuned).metadata.provenance.tune == "lora"
    adapters, tuned_adapters = (load_file(path / ADAPTER_WEIGHTS_FILE) for path in (student, tuned))
    assert any(not np.array_equal(adapters[name], tuned_adapters[name]) for name in adapters)
    weights, tuned_weights = (load_file(path / "model.safetensors") for path in (student, tuned))
    np.testing.assert_array_equal(weights["model.norm.weight"], tuned_weights["model.norm.weight"])
