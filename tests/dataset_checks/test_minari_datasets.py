import inspect
import json
import shutil

import h5py
import minari
import numpy as np
import pyarrow as pa
import pytest
import torch
from dataset_checks.recording import Sampler, push_one_action, record
from gymnasium import spaces

import tensorspecs as ts
from tensorspecs.core.nested import is_non_tensor
from tensorspecs.datasets import chunks
from tensorspecs.datasets.formats.disk import OpenFiles
from tensorspecs.datasets.formats.minari import Minari

storages = pytest.mark.parametrize("storage", ["hdf5", "arrow", "parquet"])

# The last Minari for NumPy 1 always writes images as JPEG.
JPEG_OPTIONS = [{}]
if "jpeg_encoding" in inspect.signature(minari.create_dataset_from_buffers).parameters:
    JPEG_OPTIONS.append({"jpeg_encoding": False})
EVERYTHING = spaces.Dict(
    camera=spaces.Box(0, 255, (32, 40, 3), np.uint8),
    depth=spaces.Box(0, 255, (32, 32), np.uint8),
    grid=spaces.Box(-1, 1, (2, 3)),
    pair=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary(2)]),
    keys=spaces.MultiDiscrete([2, 5]),
    mission=spaces.Text(5),
)


@storages
@pytest.mark.parametrize("env", ["Pendulum-v1", "CartPole-v1", "Blackjack-v1"])
def test_a_recorded_dataset_is_clean(tmp_path, env, storage):
    folder = record(tmp_path, env, storage)
    report = ts.check_dataset(folder, strict=True)
    assert (report.ok, report.rows) == (True, minari.MinariDataset(folder / "data").total_steps)
    assert ts.check_dataset(folder, ts.infer(folder)).ok


@storages
def test_a_bad_action_is_found_by_episode_and_step(tmp_path, storage):
    folder = record(tmp_path, "Pendulum-v1", storage, spoil=push_one_action)
    for source in (folder, folder / "data", folder / "data" / "metadata.json"):
        (found,) = ts.check_dataset(source).violations
        assert (found.file, found.episode, found.row, found.value) == (str(source), 1, 7, 2.5)
        assert (found.reason, found.count, found.total) == ("is above 2.0", 1, 60)


def assert_same(ours, theirs):
    if isinstance(ours, dict):
        theirs = theirs if isinstance(theirs, dict) else {str(i): x for i, x in enumerate(theirs)}
        assert ours.keys() == theirs.keys()
        for name in ours:
            assert_same(ours[name], theirs[name])
    else:
        np.testing.assert_array_equal(ours.tolist() if is_non_tensor(ours) else ours, theirs)


@storages
@pytest.mark.parametrize("options", JPEG_OPTIONS, ids=str)
def test_every_space_reads_as_minari_reads_it(tmp_path, storage, options):
    env = Sampler(EVERYTHING, spaces.Discrete(2, start=5))
    folder = record(tmp_path, env, storage, episodes=2, **options)
    assert ts.check_dataset(folder).ok
    theirs = minari.MinariDataset(folder / "data").storage.get_episodes([1])
    with OpenFiles() as files:
        ours = chunks.read_all(Minari(folder / "data").open(files)(1)[0])
    assert_same(ours, {name: x for name, x in next(iter(theirs)).items() if name != "id"})


@storages
def test_images_are_decoded_and_checked_against_a_given_spec(tmp_path, storage):
    def flash(image, step):
        return np.full_like(image, 200 * (step == 3))

    folder = record(tmp_path, Sampler(EVERYTHING["depth"], change=flash), storage)
    spec = ts.Composite(observation=ts.Bounded(0, 100, (32, 32), dtype=torch.uint8))
    found = ts.check_dataset(folder, spec).violations[0]
    assert (found.episode, found.index, found.value, found.count) == (0, (3, 0, 0), 200, 3 * 1024)


@storages
def test_a_lost_episode_does_not_hide_the_next(tmp_path, storage):
    folder = record(tmp_path, "Pendulum-v1", storage, spoil=push_one_action)
    if storage == "hdf5":
        with h5py.File(folder / "data/main_data.hdf5", "a") as file:
            del file["episode_0"]
            file["episode_2/actions"].resize(19, axis=0)
        damage = "actions has 19 rows, but 20 steps need 20"
    else:
        shutil.rmtree(folder / "data/0")
        (file,) = folder.glob(f"data/2/*.{storage}")
        file.write_bytes(file.read_bytes()[:-50])
        damage = "is truncated"
    report = ts.check_dataset(folder)
    assert ([found.episode for found in report.violations], report.rows) == ([1], 20)
    reasons = {unread.episodes: unread.reason for unread in report.unread}
    assert reasons[0,] == "is missing"
    assert reasons[2,].startswith(damage)


def test_a_reward_that_is_nan_fails_though_no_space_describes_it(tmp_path):
    folder = record(tmp_path, "Pendulum-v1")
    with h5py.File(folder / "data/main_data.hdf5", "a") as file:
        file["episode_2/rewards"][4] = np.nan
        file["episode_1/infos/height"] = [0.0, np.nan]
    assert "episode 2, step 4: rewards[4] = nan" in str(ts.check_dataset(folder))
    assert "episode 1, step 1: infos.height[1] = nan" in str(ts.check_dataset(folder))


def test_the_environment_in_the_metadata_is_never_built(tmp_path, monkeypatch):
    file = record(tmp_path, "CartPole-v1") / "data/metadata.json"
    (tmp_path / "trap.py").write_text("open(__file__ + '.sprung', 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    metadata = json.loads(file.read_text())
    metadata["env_spec"] = json.dumps(json.loads(metadata["env_spec"]) | {"entry_point": "trap:E"})
    del metadata["observation_space"]
    file.write_text(json.dumps(metadata))
    assert ts.check_dataset(file.parent).unread
    assert not list(tmp_path.glob("*.sprung"))


@pytest.mark.parametrize(("version", "ok"), [("0.5.0", True), ("0.5.1", True), ("0.5.2", False)])
def test_the_int32_of_early_releases_is_no_fault(tmp_path, version, ok):
    folder = record(tmp_path, "Blackjack-v1", "arrow")
    for file in folder.glob("data/*/*.arrow"):
        table = pa.ipc.open_file(file.read_bytes()).read_all()
        narrow = {
            "actions": pa.int32(),
            "observations": pa.struct(dict.fromkeys("012", pa.int32())),
        }
        table = table.drop_columns("infos")
        table = table.cast(pa.schema({f.name: narrow.get(f.name, f.type) for f in table.schema}))
        with pa.ipc.new_file(file, table.schema) as writer:
            writer.write_table(table)
    file = folder / "data/metadata.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"minari_version": version}))
    assert ts.check_dataset(folder).ok == ok


@pytest.mark.parametrize(
    ("version", "note"), [("0.5.0", bytes([2, 49])), ("0.5.1", bytes([2, 49])), ("0.5.2", b"2,49")]
)
def test_the_shape_of_an_info_is_read_as_its_release_wrote_it(tmp_path, version, note):
    folder = record(tmp_path, "Pendulum-v1", "arrow")
    for file in folder.glob("data/*/*.arrow"):
        table = pa.ipc.open_file(file.read_bytes()).read_all()
        grids = pa.FixedSizeListArray.from_arrays(np.zeros(len(table) * 98), 98)
        field = pa.field("grid", grids.type, metadata={"shape": note})
        infos = pa.StructArray.from_arrays([grids], fields=[field])
        table = table.drop_columns("infos").append_column("infos", infos)
        with pa.ipc.new_file(file, table.schema) as writer:
            writer.write_table(table)
    file = folder / "data/metadata.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"minari_version": version}))
    spec = ts.Composite(infos={"grid": ts.Unbounded((2, 49), dtype=torch.float64)})
    assert ts.check_dataset(folder, spec).ok


def test_minari_0_4_has_its_metadata_in_the_main_file(tmp_path):
    folder = record(tmp_path, "Pendulum-v1", spoil=push_one_action)
    main_file, file = folder / "data/main_data.hdf5", folder / "data/metadata.json"
    expected, metadata = ts.check_dataset(folder), json.loads(file.read_text())
    file.unlink()
    assert str(ts.check_dataset(folder)).endswith("has lost its metadata.json")
    with h5py.File(main_file, "a") as main:
        for name in ("total_episodes", "total_steps", "observation_space", "action_space"):
            main.attrs[name] = metadata[name]
    assert ts.check_dataset(folder) == expected
    assert [found.row for found in ts.check_dataset(main_file).violations] == [7]


@storages
def test_damaged_metadata_is_named(tmp_path, storage):
    folder = record(tmp_path, "Pendulum-v1", storage, episodes=1)
    (folder / "data/metadata.json").write_text('{"total_epi')
    assert "has a damaged metadata.json: invalid JSON" in str(ts.check_dataset(folder))


def test_a_spec_may_name_the_infos_or_a_key_that_is_missing(tmp_path):
    folder = record(tmp_path, "Pendulum-v1", episodes=1)
    spec = ts.Composite({"infos/clock": ts.Categorical(20, (1,)), "goal": ts.Binary(1)})
    found = ts.check_dataset(folder, spec).violations
    assert [(v.key, v.row) for v in found] == [(("goal",), None), (("infos/clock",), 20)]


class Damped(ts.Composite):
    """No torque may push the pendulum the way that it is already turning."""

    def is_in(self, value):
        pushes = value["observations"][..., 2] * value["actions"][..., 0] > 0
        return super().is_in(value) and not pushes.any()


def test_a_rule_across_entries_is_applied_to_each_step(tmp_path):
    path = record(tmp_path, "Pendulum-v1")
    pushes = [
        (episode.id, step)
        for episode in minari.MinariDataset(path / "data")
        for step in np.flatnonzero(episode.observations[:-1, 2] * episode.actions[:, 0] > 0)
    ]
    found = ts.check_dataset(path, Damped(dict(ts.load(path).items()))).violations
    assert [(violation.episode, violation.row) for violation in found] == pushes[:3]
    assert (found[0].count, found[0].total) == (len(pushes), 60)
