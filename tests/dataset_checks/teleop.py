"""Synthetic teleoperation, and the faults that can be planted in it or in any other recording."""

import numpy as np

JOINTS = ["pan", "lift", "elbow", "wrist", "roll", "gripper"]
HOME, REACH = np.array([0, -60, 55, 40, -10, 0]), np.array([45, 50, -50, 30, 35, 0])
ENCODER_STEP = 360 / 4096


def teleop(number, rows=None):
    """The state and the action of an arm, in degrees.

    The follower trails the leader by three rows, sags a little, has a 12-bit encoder and is held
    open by what it grips. Every third episode leaves the roll joint alone. None of that is a fault.
    """
    random = np.random.default_rng(number)
    rows = rows or int(random.integers(240, 290))
    time = np.linspace(0, 1, rows)[:, None]
    wiggle = sum(
        random.uniform(0.1, 0.3, 6) * np.sin(2 * np.pi * (k * time + random.random(6)))
        for k in (1, 2, 3)
    )
    action = HOME + REACH * np.sin(np.pi * time) ** 2 * (random.uniform(0.6, 1, 6) + wiggle)
    if number % 3 == 0:
        action[:, 4] = HOME[4]
    turns = np.array([0.2, 0.24, 0.4, 0.44, 0.7, 0.74, 0.85, 0.89]) + random.uniform(-0.04, 0.04)
    action[:, 5] = np.interp(time[:, 0], turns, [0, 40, 40, 0, 0, 40, 40, 0])
    state = action[np.maximum(np.arange(rows) - 3, 0)] + [0, 1.5, 2, 0.5, 0, 0.5]
    holds = (time[:, 0] > turns[2]) & (time[:, 0] < turns[5])
    state[holds, 5] = np.maximum(state[holds, 5], random.uniform(10, 16))
    return [np.float32(np.round(x / ENCODER_STEP) * ENCODER_STEP) for x in (state, action)]


def save(folder, episodes):
    folder.mkdir(exist_ok=True)
    for number, (state, action) in enumerate(episodes):
        np.savez(folder / f"episode_{number}.npz", state=state, action=action)
    return folder


FAULTS = (
    *("spike", "cut", "units", "frozen", "stuck", "swap", "flip", "late", "copy", "offset"),
    *("aborted", "sticks", "trimmed copy", "wrap"),
)


def planted(fault, episodes, number, random):
    """Episode `number` with a fault, at a random place in a random one of its working joints."""
    state, action = (x.copy() for x in episodes[number])
    usual = np.median([np.ptp(x, axis=0) for x, _ in episodes], 0)
    moves = np.minimum(np.ptp(state, axis=0), np.ptp(action, axis=0))
    working = (moves > usual / 2) & (usual > np.quantile(usual[usual > 0], 0.75) / 4)
    joint, partner = random.choice(np.flatnonzero(working), 2, replace=False)
    rows, sign, in_degrees = len(state), random.choice([-1, 1]), usual.max() > 7
    original = episodes[(number + random.integers(1, len(episodes))) % len(episodes)]

    def start_of_move(x, length):
        """A row after which `x`, in usual ranges, gets a third of one further, or else furthest."""
        distances = abs(x[length:] - x[:-length]).max(1)[1:-1]
        return 1 + random.choice(np.flatnonzero(distances >= min(1 / 3, distances.max())))

    match fault:
        case "spike":
            state[random.integers(1, rows - 1), joint] += (
                sign * random.uniform(0.5, 2) * usual[joint]
            )
        case "cut":
            length = min(60, rows // 4)
            start = start_of_move(state[:, working] / usual[working], length)
            return [np.delete(x, slice(start, start + length), 0) for x in (state, action)]
        case "units":
            return [np.deg2rad(x) if in_degrees else np.rad2deg(x) for x in (state, action)]
        case "frozen":
            state[:] = state[0]
        case "stuck":
            state[:, joint] = state[0, joint]
        case "swap":
            state[:, [joint, partner]] = state[:, [partner, joint]]
        case "flip":
            action[:, joint] *= -1
        case "late":
            action = action[np.maximum(np.arange(rows) - 10, 0)]
        case "copy":
            return original
        case "offset":
            state[:, joint] += sign * usual[joint] / 3
        case "aborted":
            length = max(int(random.uniform(0, 0.3) * rows), 1)
            return [state[:length], action[:length]]
        case "sticks":
            start = start_of_move(action[:, [joint]] / usual[joint], rows // 4)
            state[start : start + rows // 4, joint] = state[start, joint]
        case "trimmed copy":
            start, cut = random.integers(1, len(original[0]) // 5, 2)
            return [x[start:-cut] for x in original]
        case "wrap":
            end = state[:, joint].min() + random.uniform(0.2, 0.8) * np.ptp(state[:, joint])
            state[state[:, joint] > end, joint] -= 360 if in_degrees else 2 * np.pi
    return [state, action]
