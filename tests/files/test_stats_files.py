"""Statistics in files: ours, whole and mergeable, and those of LeRobot, openpi and GR00T."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

import tensorspecs as ts
from tensorspecs.cli import main

FROZEN = Path(__file__).parent / "data" / "0.3.0" / "stats.json"
ARM = ts.Unbounded(2, labels=["pan", "lift"], units="deg")


def record(path, rows, seed, shift=0):
    rng = np.random.default_rng(seed)
    state = np.float32(rng.normal([shift, 50], [1, 10], (rows, 2)))
    view = rng.integers(0, [50, 100, 256], (rows, 4, 5, 3), np.uint8)
    np.savez(path, state=state, action=state + 1, reward=rng.random(rows), view=view)
    return state


def test_saved_statistics_merge_to_those_of_one_pass(tmp_path):
    files = [tmp_path / f"day{i}.npz" for i in range(3)]
    data = np.concatenate([record(file, 6000, i, 3 * i) for i, file in enumerate(files)])
    for file in files:
        ts.save(ts.stats(file), file.with_suffix(".json"))
    parts = [ts.load(file.with_suffix(".json")) for file in files]
    merged, whole = ts.Stats.merge(parts), ts.stats(files)
    assert parts == [ts.stats(file) for file in files]
    assert (merged.rows, list(merged)) == (18_000, list(whole))
    for key in whole:
        for name in ("count", "mean", "std", "min", "max"):
            assert_close(getattr(merged[key], name), getattr(whole[key], name), rtol=1e-12, atol=0)
    error = merged["state"].quantile_error
    assert 0 < error < 0.005
    for q in (0.01, 0.5, 0.99):
        low, high = np.quantile(data, [q - error, q + error], 0)
        assert (low <= merged["state"].quantile(q).numpy()).all()
        assert (merged["state"].quantile(q).numpy() <= high).all()


def test_unlike_statistics_are_not_merged(tmp_path):
    record(tmp_path / "a.npz", 5, 0)
    specs = [ARM, ts.Unbounded(2, labels=["lift", "pan"]), ts.Unbounded(2, units="rad")]
    first, *others = [ts.stats(tmp_path, ts.Composite(state=spec)) for spec in specs]
    others.append(ts.stats(tmp_path))
    for other, message in zip(others, ["labels", "is in 'rad'", "only some"], strict=True):
        with pytest.raises(ts.SpecError, match=message):
            ts.Stats.merge([first, other])
    with pytest.raises(TypeError):
        first.merge([first])


def test_a_stored_file_opens():
    stats = ts.load(FROZEN)
    assert (stats.rows, list(stats)) == (3, ["state", "view"])
    assert stats["state"].mean.tolist() == [2, 30]
    assert stats["state"].quantile(0.25).tolist() == [1, 20]
    assert stats["view"].quantile(1).flatten().tolist() == [33, 34, 35]
    assert "lift (deg)" in str(stats)
    assert ts.Stats.merge([stats, stats])["state"].count.tolist() == [6, 6]


def test_a_damaged_file_is_refused_or_still_whole(tmp_path):
    text, path, expected = FROZEN.read_text(), tmp_path / "stats.json", ts.load(FROZEN)
    for old, new, message in [
        ('"statistics": 1', '"statistics": 2', "upgrade tensorspecs"),
        ('"moments"', '"moment"', "they lack 'moments'"),
        ('"float64", [2]', '"float64", [3]', "damaged"),
        ('"float64", [2]', '"float64", [2000000000]', "exceed the limit"),
        ('"shape": [2]', '"shape": [4]', "damaged"),
        (text[-40:], "", "cut short"),
    ]:
        path.write_text(text.replace(old, new, 1))
        with pytest.raises(ts.LoadError, match=f"stats.json: .*{message}"):
            ts.load(path)
    start = text.index('"float64", [2], "') + 17
    for place in range(start, text.index('"', start)):
        path.write_text(text[:place] + "Z" + text[place + 1 :])
        try:
            found = ts.load(path)
        except ts.LoadError:
            continue
        assert found == expected


def test_a_spec_and_statistics_do_not_replace_each_other(tmp_path):
    stats = ts.load(FROZEN)
    for first, second in ((stats, ARM), (ARM, stats)):
        ts.save(first, tmp_path / "x.json", force=True)
        ts.save(first, tmp_path / "x.json")
        with pytest.raises(FileExistsError):
            ts.save(second, tmp_path / "x.json")


SIX = {
    "mean": [1, 10],
    "std": [2, 4],
    "min": [-4, 0],
    "max": [6, 20],
    "q01": [-3, 2],
    "q99": [5, 18],
}
X = torch.tensor([3.0, 6.0])
EXPECTED = {"mean_std": [1, -1], "min_max": [0.4, -0.4], "quantile": [0.5, -0.5]}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".safetensors"):
            save_file({key: torch.tensor(x).float() for key, x in content.items()}, folder / name)
        else:
            (folder / name).write_text(json.dumps(content), "utf-8-sig")


STEP = {"registry_name": "normalizer_processor", "state_file": "step.safetensors"}
FOREIGN = {
    "LeRobot's dataset": ({"meta/stats.json": {"a.b": SIX | {"count": [9]}}}, "a.b"),
    "LeRobot's checkpoint": (
        {
            "pretrained_model/policy_preprocessor.json": {"steps": [{"registry_name": "x"}, STEP]},
            "pretrained_model/step.safetensors": {f"a.b.{name}": x for name, x in SIX.items()},
        },
        "a.b",
    ),
    "an older one": (
        {
            "config.json": {"input_features": {"a.b_c": {}}},
            "model.safetensors": {f"normalize_inputs.buffer_a_b_c.{n}": x for n, x in SIX.items()}
            | {"backbone.norm.mean": [0]},
        },
        "a.b_c",
    ),
    "openpi": ({"assets/me/arm/norm_stats.json": {"norm_stats": {"state": SIX}}}, "state"),
    "GR00T N1.5": (
        {
            "experiment_cfg/metadata.json": {
                "gr1": {"statistics": {"state": {"arm": SIX}}, "embodiment_tag": "gr1"}
            }
        },
        ("gr1", "state", "arm"),
    ),
    "a later one": ({"statistics.json": {"gr1": {"action": {"arm": SIX}}}}, "gr1.action.arm"),
}


@pytest.mark.parametrize(("files", "key"), FOREIGN.values(), ids=FOREIGN)
def test_other_tools_statistics_normalise_by_their_formulas(tmp_path, files, key):
    write(tmp_path, files)
    stats = ts.load_stats(tmp_path)
    assert len(list(stats)) == 1
    for mode, expected in EXPECTED.items():
        assert ts.nn.Normalize(ARM, stats[key], mode)(X).tolist() == pytest.approx(expected)
    ts.save(stats, tmp_path / "ours.json")
    assert ts.load(tmp_path / "ours.json") == pickle.loads(pickle.dumps(stats)) == stats
    with pytest.raises(ts.SpecError, match="cannot be merged"):
        ts.Stats.merge([stats, stats])
    with pytest.raises(ts.SpecError, match="state no q50"):
        stats[key].quantile(0.5)


def test_the_episodes_of_version_2_1_are_pooled(tmp_path):
    episodes = [np.random.default_rng(n).normal(n, 1, (n, 2)) for n in (3, 8)]
    lines = [
        {name: getattr(x, name)(0).tolist() for name in ("min", "max", "mean", "std")}
        | {"count": [len(x)]}
        for x in episodes
    ]
    write(tmp_path, {"meta/info.json": {"features": {"action": {"names": ["lift", "pan"]}}}})
    text = "\n".join(json.dumps({"stats": {"action": line}}) for line in lines)
    (tmp_path / "meta/episodes_stats.jsonl").write_text(text)
    stats = ts.load_stats(tmp_path)
    assert stats["action"].std.numpy() == pytest.approx(np.concatenate(episodes).std(0))
    with pytest.raises(ts.SpecError, match="have the labels"):
        ts.nn.Normalize(ARM, stats["action"])


@pytest.mark.parametrize("shape", [(3, 8, 8), (8, 8, 3)])
def test_lerobots_camera_suits_bytes_and_floats(tmp_path, shape):
    camera = {"mean": [[[0.2]], [[0.4]], [[0.6]]], "std": [[[0.2]]] * 3}
    write(tmp_path, {"meta/stats.json": {"top": camera}})
    stats, frame = ts.load_stats(tmp_path)["top"], torch.full(shape, 102, dtype=torch.uint8)
    for spec, x in (
        (ts.Bounded(0, 255, shape, dtype=torch.uint8), frame),
        (ts.Unbounded(shape), frame / 255),
    ):
        pixel = ts.nn.Normalize(spec, stats)(x).movedim(shape.index(3), -1)[5, 5]
        assert pixel.tolist() == pytest.approx([1, 0, -1], abs=1e-5)
        assert torch.equal(ts.nn.Normalize(spec, camera)(x), ts.nn.Normalize(spec, stats)(x))
    flat = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
    with pytest.raises(ts.SpecError, match="scale them by 255"):
        ts.nn.Normalize(ts.Bounded(0, 255, shape, dtype=torch.uint8), flat)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"notes.json": {}}, "holds no stored statistics"),
        ({"stats.json": {"lr": 3, "max": {"a": 1}}}, "holds no statistics"),
        ({"stats.json": {"a": SIX | {"std": [1]}}}, "a: the statistics differ in their shapes"),
        ({"stats.json": {"a": SIX | {"std": [1, -1]}}}, "a: the std is negative"),
        ({"stats.json": {"a": SIX | {"std": ["1", "2"]}}}, "a: the std is not made of numbers"),
        ({"policy_preprocessor.json": {"steps": [STEP]}}, "has lost its file step.safetensors"),
        ({f"assets/{name}/norm_stats.json": {} for name in "ab"}, "several statistics"),
    ],
)
def test_a_faulty_foreign_file_is_refused_with_its_cause(tmp_path, files, message):
    write(tmp_path, files)
    with pytest.raises(ts.LoadError, match=message):
        ts.load_stats(tmp_path)


def test_a_plain_mapping_needs_only_what_the_mode_needs():
    given = {"mean_std": {"mean": [1, 10], "var": np.array([4, 16])}}
    given["min_max"] = {name: torch.tensor(SIX[name]) for name in ("min", "max")}
    given["quantile"] = {name: SIX[name] for name in ("q01", "q99")} | {"mean": None}
    for mode, stats in given.items():
        norm = ts.nn.Normalize(ts.Composite(arm=ARM), {"arm": stats}, mode)
        loaded = ts.nn.Normalize(norm.spec, mode=mode)
        loaded.load_state_dict(norm.state_dict())
        assert loaded({"arm": X})["arm"].tolist() == pytest.approx(EXPECTED[mode])
        assert_close(loaded.eval().inverse(norm({"arm": X}))["arm"], X)
        with pytest.raises(ts.SpecError, match="call reset"):
            loaded.update({"arm": X})
    with pytest.raises(ts.SpecError, match="needs q01 and q99, but the statistics have only mean"):
        ts.nn.Normalize(ARM, given["mean_std"], "quantile")
    still = ts.nn.Normalize(ARM, {"mean": [1, 10], "std": [0, 4]})
    assert still(X).tolist() == pytest.approx([2, -1])


def test_reset_replaces_all_or_nothing():
    norm = ts.nn.Normalize(ts.Composite(a=ARM, b=ARM), {"a": SIX, "b": SIX})
    value, other = {"a": X, "b": X}, SIX | {"mean": [3, 6], "count": 3}
    with pytest.raises(ts.SpecError, match="b: .*NaN"):
        norm.reset({"a": other, "b": SIX | {"std": [1, np.nan]}})
    assert norm(value)["a"].tolist() == pytest.approx([1, -1])
    norm.reset({"a": other, "b": other})
    norm.update({"a": X + 4, "b": X})
    assert norm.stats_of("a").mean.tolist() == [4, 7]
    norm.reset()
    assert torch.equal(norm(value)["a"], X)


def test_the_command_writes_each_format_and_replaces_a_file_only_if_forced(tmp_path, capsys):
    state, data, out = (
        record(tmp_path / "a.npz", 50, 0),
        str(tmp_path / "a.npz"),
        tmp_path / "s.json",
    )
    command = ["stats", data, "-o", str(out)]
    assert main(command) == 0
    assert ts.load(out) == ts.stats(data)
    assert main([*command, "--format", "openpi"]) == 2
    assert "--force" in capsys.readouterr().err
    assert main([*command, "--format", "openpi", "--force"]) == 0
    written = json.loads(out.read_text())["norm_stats"]
    assert list(written) == ["state", "actions"]
    assert written["actions"]["q99"] == pytest.approx(np.quantile(state + 1, 0.99, 0))
    assert main([*command, "--format", "lerobot", "--force"]) == 0
    written, view = json.loads(out.read_text()), np.load(data)["view"] / 255
    assert (written["reward"]["count"], len(written["reward"]["mean"])) == ([50], 1)
    assert np.array(written["view"]["std"]) == pytest.approx(view.std((0, 1, 2))[:, None, None])
    assert main(["show", str(out)]) == 0
    assert main(["stats", data, "-o", data, "--force"]) == 2


def test_two_recordings_are_compared_joint_by_joint(tmp_path, capsys):
    for name, shift in (("a", 0), ("b", 0), ("c", 3)):
        record(tmp_path / f"{name}.npz", 300, ord(name), shift)
        stats = ts.stats(
            tmp_path / f"{name}.npz", ts.Composite(state=ARM, view=ts.Unbounded((4, 5, 3)))
        )
        ts.save(stats, tmp_path / f"{name}.json")
    a, b, c = (str(tmp_path / f"{name}.json") for name in "abc")
    assert main(["diff", a, b]) == 0
    assert "none of 5 elements differ" in capsys.readouterr().out
    assert main(["diff", a, c, "--json"]) == 1
    found = json.loads(capsys.readouterr().out)["elements"]
    assert [(row["element"], row["difference"][:9]) for row in found[:2]] == [
        ("pan", "shifted b"),
        ("lift", ""),
    ]
    assert main(["diff", a, "gym:CartPole-v1"]) == 2


def test_a_stated_count_of_one_element_is_saved(tmp_path):
    write(tmp_path, {"stats.json": {"time": {"mean": [1], "std": [2], "count": [10]}}})
    assert pickle.loads(pickle.dumps(ts.load_stats(tmp_path)))["time"].count.tolist() == [10]


@pytest.mark.parametrize(
    "junk", [{"count": 0}, {"min": [0, 0], "max": [0, 0]}, {"max": [np.inf] * 2}]
)
def test_fields_that_the_mode_does_not_need_cannot_change_its_result(junk):
    assert ts.nn.Normalize(ARM, SIX | junk)(X).tolist() == pytest.approx([1, -1])


@pytest.mark.parametrize(
    "names",
    [["a", "b"], {"motors": ["a", "b"]}, {"left": ["a"], "right": ["b"]}, {"b": 1, "a": 0}],
)
def test_lerobots_statistics_have_their_labels_however_those_are_grouped(tmp_path, names):
    (tmp_path / "meta").mkdir()
    info = {"features": {"action": {"dtype": "float32", "shape": [2], "names": names}}}
    (tmp_path / "meta/info.json").write_text(json.dumps(info))
    (tmp_path / "meta/stats.json").write_text('{"action": {"mean": [1, 2], "std": [1, 1]}}')
    stats = ts.load_stats(tmp_path)["action"]
    ts.nn.Normalize(ts.Unbounded(2, labels=["a", "b"]), stats)
    with pytest.raises(ts.SpecError, match="the statistics have the labels"):
        ts.nn.Normalize(ts.Unbounded(2, labels=["b", "a"]), stats)
