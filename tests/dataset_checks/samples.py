"""Small datasets of synthetic values, unpacked from data/datasets.tar.xz.

| name | written by | planted fault |
|---|---|---|
| so101_v2, so101_v3 | LeRobot 0.3.3 and 0.4.4: episodes of 30, 24, 27 and 21 frames, with video | |
| lerobot_v3_video, lerobot_v3_image | LeRobot 0.4.4 | |
| lerobot_v3_bad | LeRobot 0.4.4 | a NaN, and an action of 4095 |
| lerobot_processor | LeRobot 0.4.4: the normaliser of a checkpoint | |
| diffusion_policy.zarr | Diffusion Policy's ReplayBuffer | |
| log.parquet | pandas | a NaN |
| rlds (in rlds.tar.xz) | tensorflow-datasets 4.9.10: episodes of 5 to 8 steps | a NaN in the last |
| shards | NumPy | |
| robomimic.hdf5 | h5py, in that tool's layout | an action of 1.79 |
| aloha, mobile_aloha, d4rl_hopper.hdf5 | h5py, in those tools' layouts | a NaN in aloha |
"""

import json
import tarfile
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

ARCHIVE = Path(__file__).parent / "data" / "datasets.tar.xz"
JOINTS = ("shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper")
LABELS = tuple(f"{joint}.pos" for joint in JOINTS)


def unpack(name, as_written=False):
    """A copy of a dataset in the working directory."""
    with tarfile.open(ARCHIVE.with_name("rlds.tar.xz") if name == "rlds" else ARCHIVE) as archive:
        members = [member for member in archive if member.name.split("/")[0] == name]
        archive.extractall(members=members, filter="data")
    if name == "so101_v3" and not as_written:
        edit_json(Path(name, "meta/stats.json"), mend_stats)
    return Path(name)


def mend_stats(stats):
    """LeRobot 0.4.4 stored a deviation of 0 for the camera, and quantiles that are too narrow."""
    stats["observation.images.top"]["std"] = [[[0.2]]] * 3
    for name in ("action", "observation.state"):
        low, high = stats[name]["min"], stats[name]["max"]
        stats[name].update(q01=low, q10=low, q90=high, q99=high)


def edit_json(path, change):
    data = json.loads(path.read_text())
    change(data)
    path.write_text(json.dumps(data))


def edit_episode(folder, episode, change):
    """Replace the rows of a LeRobot episode, as dicts, by what `change` gives for them."""
    for file in folder.glob("data/*/*.parquet"):
        table = pq.ParquetFile(file).read()
        rows = table.to_pylist()
        places = [i for i, row in enumerate(rows) if row["episode_index"] == episode]
        if places:
            rows[places[0] : places[-1] + 1] = change(rows[places[0] : places[-1] + 1])
            file.unlink()
            if rows:
                pq.write_table(pa.Table.from_pylist(rows, table.schema), file)


def edit_values(folder, episode, name, change):
    """Let `change` write into the array of one feature of a LeRobot episode."""

    def change_rows(rows):
        values = np.array([row[name] for row in rows])
        change(values)
        return [row | {name: value} for row, value in zip(rows, values.tolist(), strict=True)]

    edit_episode(folder, episode, change_rows)


def set_value(folder, episode, name, index, value):
    edit_values(folder, episode, name, lambda values: values.__setitem__(index, value))


def write_rollouts(path):
    """Episodes of 4, 7 and 9 steps, as the library imitation joins them."""
    random = np.random.default_rng(0)
    arrays = {"obs": random.random((23, 3)), "acts": random.random((20, 1)), "rews": np.ones(20)}
    arrays |= {"indices": np.array([4, 11]), "terminal": np.ones(3, bool)}
    np.savez_compressed(path, **arrays)
    return arrays


def write_maniskill(path):
    """Trajectories of 5, 6 and 7 steps."""
    random = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        for number, steps in enumerate((5, 6, 7)):
            arrays = {"actions": random.random((steps, 2)), "terminated": np.zeros(steps, bool)}
            arrays["obs"], arrays["env_states/actors/cube"] = random.random((2, steps + 1, 3))
            file.update({f"traj_{number}/{name}": x for name, x in arrays.items()})
