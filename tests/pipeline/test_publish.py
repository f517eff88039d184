import getpass
import shutil
import threading
from pathlib import Path

import datasets
import huggingface_hub
import pandas as pd
import pyarrow as pa
import pytest
from huggingface_hub import constants
from mock_hub import TOKEN, MockHubServer, MockRepo

from lunar_pilot import pipeline
from lunar_pilot.data import repack
from lunar_pilot.data.checkpoints import compute_checkpoint_fingerprint
from lunar_pilot.data.dataset import SPLITS, open_dataset
from lunar_pilot.data.files import read_json, write_json
from lunar_pilot.data.hub import resolve_directory
from lunar_pilot.pipeline import collection
from lunar_pilot.students.checkpoint import CONFIG_FILES, OPTIONAL_FILES

FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "fixtures/format-1"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """The client reads its environment variables on import, so its constants are patched."""
    monkeypatch.chdir(tmp_path)
    with MockHubServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        settings = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / ".cache"),
            "HF_TOKEN_PATH": str(tmp_path / ".token"),
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_OFFLINE": False,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield server
        server.shutdown()


def read_files(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


def test_dataset_is_uploaded_as_private_and_each_revision_downloads(hub, dataset, tmp_path):
    first_revision = pipeline.publish(dataset, "team/flights")["revision"]
    pipeline.publish(pipeline.generate(flights=1, out="smaller"), "team/flights")
    repo = hub.repos["dataset", "team/flights"]
    assert repo.is_private
    assert set(repo.get_files()) == {"README.md", "manifest.json", "flights.parquet", "data/train-0000000.parquet"}
    manifest = open_dataset(dataset).manifest
    assert open_dataset(f"team/flights@{first_revision}").manifest == manifest
    assert pipeline.export("team/flights", out="out").keys() == {"train.jsonl"}

    snapshot = huggingface_hub.snapshot_download("team/flights", repo_type="dataset", revision=first_revision)
    loaded = datasets.load_dataset(snapshot, cache_dir=str(tmp_path / "loaded"))
    assert loaded.num_rows == {split: manifest.count_rows(split) for split in SPLITS}
    uploaded = b"".join(repo.get_files(first_revision).values())
    assert not any(secret.encode() in uploaded for secret in (TOKEN, str(dataset.parent), f"/{getpass.getuser()}/"))


def test_many_shards_are_merged_into_few_files_with_the_same_rows(hub, monkeypatch):
    monkeypatch.setattr(collection, "MAX_BATCH_SIZE", 2)
    monkeypatch.setattr(repack, "MAX_SHARDS_PER_SPLIT", 2)
    original = open_dataset(pipeline.generate(flights=10, workers=1, out="data"))
    assert len(original.manifest.splits["train"]) == 5
    pipeline.publish("data", "team/flights")
    downloaded = open_dataset("team/flights")
    assert [len(shards) for shards in downloaded.manifest.splits.values()] == [2, 1]
    for split in SPLITS:
        expected = pa.concat_tables(original.iter_tables(split, None))
        assert pa.concat_tables(downloaded.iter_tables(split, None)).equals(expected)
        assert downloaded.manifest.count_rows(split) == len(expected)


def test_model_card_has_its_own_results_and_the_checkpoint_runs_from_the_hub(hub, checkpoint, run_failing_command):
    options = {"seeds": "0", "faults": "0.4", "context": 0, "backend": "torch"}
    local_report = pipeline.shield_eval(checkpoint, out="flown", **options)
    card = huggingface_hub.ModelCard(pipeline.publish(checkpoint, "team/pilot", report="flown", public=True)["card"])
    assert {result.metric_type: result.metric_value for result in card.data.eval_results} == pytest.approx(
        {"success_rate": 1, "veto_rate": local_report["total"]["veto_rate"]}, abs=1e-6
    )
    assert "from scratch" in card.text
    assert "lunar-pilot finetune dataset" in card.text
    assert pipeline.shield_eval("team/pilot@main", out="again", **options)["total"] == local_report["total"]
    assert "not flown by this checkpoint" in run_failing_command("publish", "nano", "team/other", "--report", "flown")

    commit_hash = hub.repos["model", "team/pilot"].resolve_revision()
    assert "already public" in run_failing_command("publish", "nano", "team/pilot")
    assert hub.repos["model", "team/pilot"].resolve_revision() == commit_hash


def test_model_card_has_valid_metadata_and_excludes_the_wrong_pad_in_a_format_1_report(hub):
    checkpoint = (FORMAT_1_DIRECTORY / "checkpoint").copy("student")
    metadata = read_json(checkpoint / "pilot.json")
    metadata["provenance"]["base"] = "owner/encoder@v1.2"
    write_json(checkpoint / "pilot.json", metadata)
    run = (FORMAT_1_DIRECTORY / "run").copy("run")
    report = read_json(run / "report.json") | {"weights": compute_checkpoint_fingerprint(checkpoint), "task": "my rig"}
    report["rows"] = [report["rows"][0] | {"flights": 4, "landed": 3, "wrong_pad": 2}]
    write_json(run / "report.json", report)

    pipeline.publish(checkpoint, "team/pilot", report="run", license="Apache-2.0")
    card = huggingface_hub.ModelCard(hub.repos["model", "team/pilot"].get_files()["README.md"].decode())
    result = card.data.eval_results[0]
    assert (result.metric_type, result.metric_value, result.dataset_type) == ("success_rate", 0.25, "my-rig")
    assert "landed 1 of 4" in card.text
    assert (card.data.base_model, card.data.license) == ("owner/encoder", "apache-2.0")


def test_dataset_card_excludes_the_wrong_pad_in_a_format_1_dataset(hub):
    path = (FORMAT_1_DIRECTORY / "dataset").copy("data") / "flights.parquet"
    episodes = pd.read_parquet(path)
    assert episodes["landed"].sum() > 1
    episodes.assign(on_target=episodes.index == 0).to_parquet(path)
    assert "of which 1 succeeded" in pipeline.publish("data", "team/flights", dry_run=True)["card"]


def test_rejected_card_is_reported_and_creates_no_repository(hub, dataset, run_failing_command):
    error_message = run_failing_command("publish", dataset, "team/flights", "--license", "mine")
    assert '"license" is invalid' in error_message
    assert "--license" in error_message
    assert not hub.repos


def test_download_takes_only_one_checkpoint_and_sends_no_telemetry(hub, monkeypatch):
    expected = {"model.safetensors", *OPTIONAL_FILES}.union(*CONFIG_FILES.values())
    ignored = {"large/model.safetensors", "large/encoder/config.json", "model.py", "encoder/weights.bin"}
    hub.repos["model", "team/models"] = MockRepo(
        False, {"1" * 40: {name: name.encode() for name in expected | ignored}}
    )
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", False)  # as if the user had imported the client first
    assert set(read_files(resolve_directory("team/models"))) == expected
    assert all(path.count("team/models") and "torch" not in user_agent for path, user_agent in hub.requests)

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert set(read_files(resolve_directory("team/models"))) == expected


def test_dry_run_sends_nothing_and_escapes_user_text(hub):
    Path("log.csv").write_text("<b>x: [1,action\n1,<script>\n2,`b`\n")
    result = pipeline.publish(pipeline.import_logs("log.csv", out="data"), "team/logs", dry_run=True)
    card = huggingface_hub.DatasetCard(result["card"])
    assert not hub.requests
    assert "<script>" not in card.text
    assert "<b>" not in card.text
    assert "&lt;script&gt;" in card.text
    assert card.data.license == "unknown"
    assert card.data["dataset_info"]["features"][-1]["struct"][-1]["name"] == "<b>x:_[1"


@pytest.mark.parametrize(
    ("failure", "expected_message"),
    [
        ("no token", "no Hub token"),
        ("wrong token", "401 Invalid credentials"),
        ("dropped connection", "was interrupted"),
        ("token in a file", "contains your token"),
    ],
)
def test_failed_upload_names_the_cause_and_changes_nothing(
    hub, dataset, run_failing_command, monkeypatch, failure, expected_message
):
    manifest_path = shutil.copytree(dataset, Path("data")) / "manifest.json"
    if failure == "token in a file":
        manifest_path.write_text(manifest_path.read_text().replace("lunar-pilot generate", TOKEN))
    monkeypatch.setenv("HF_TOKEN", {"no token": "", "wrong token": "hf_wrong"}.get(failure, TOKEN))
    hub.drops_commits = failure == "dropped connection"
    original_files = read_files(Path("data"))
    assert expected_message in run_failing_command("publish", "data", "team/flights")
    assert read_files(Path("data")) == original_files
    assert not any(files for repo in hub.repos.values() for files in repo.files_by_commit.values())
