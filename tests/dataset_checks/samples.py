"""Small datasets of synthetic values, unpacked from data/datasets.tar.xz.

| name | written by | planted fault |
|---|---|---|
| so101_v2, so101_v3 | LeRobot 0.3.3 and 0.4.4: episodes of 30, 24, 27 and 21 frames, with video | |
| lerobot_v3_video, lerobot_v3_image | LeRobot 0.4.4 | |
| lerobot_v3_bad | LeRobot 0.4.4 | a NaN, and an action of 4095 |
| lerobot_processor | LeRobot 0.4.4: the normaliser of a checkpoint | |
| diffusion_policy.zarr | Diffusion Policy's ReplayBuffer | |
| log.parquet | pandas | a NaN |
| shards | NumPy | |
| robomimic.hdf5 | h5py, in that tool's layout | an action of 1.79 |
| aloha, mobile_aloha, d4rl_hopper.hdf5 | h5py, in those tools' layouts | a NaN in aloha |
"""

import json
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

ARCHIVE = Path(__file__).parent / "data" / "datasets.tar.xz"
JOINTS = ("shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper")
LABELS = tuple(f"{joint}.pos" for joint in JOINTS)


def unpack(name):
    """A copy of a dataset in the working directory."""
    with tarfile.open(ARCHIVE) as archive:
        members = [member for member in archive if member.name.split("/")[0] == name]
        archive.extractall(members=members, filter="data")
    return Path(name)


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
