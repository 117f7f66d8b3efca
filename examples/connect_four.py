"""Play 256 games of PettingZoo's Connect Four, with one masked draw for each turn's moves."""

import io

import numpy as np
import torch
from pettingzoo.classic import connect_four_v3

import tensorspecs as ts

GAMES = 256

observation = ts.Composite(
    observation=ts.Bounded(0, 1, (6, 7, 2), dtype=torch.int8),
    action_mask=ts.Binary(7, dtype=torch.bool),
)
action = ts.Categorical(7)


def observe(games):
    """What the player to move sees in each game, as one batch."""
    seen = [game.observe(game.agent_selection) for game in games]
    arrays = {key: np.stack([own[key] for own in seen]) for key in observation}
    return observation.encode(arrays, batch_dims=1)


def play():
    # Without its wrappers, the game would not forgive an illegal move.
    games = [connect_four_v3.raw_env() for _ in range(GAMES)]
    for seed, game in enumerate(games):
        game.reset(seed=seed)
    running, moves, illegal = torch.ones(GAMES, dtype=torch.bool), 0, 0
    while running.any():
        batch = observe(games)
        observation.assert_is_in(batch)
        # A finished game allows no move, so its row takes the fallback.
        columns = action.rand(mask=batch["action_mask"] & running[:, None], fallback=-1)
        for i in running.nonzero().flatten().tolist():
            game, column = games[i], int(columns[i])
            illegal += game.board[column] != 0  # the top of that column is taken
            moves += 1
            game.step(column)
            running[i] = not all(game.terminations.values())
    print(f"Played {GAMES} games: {moves} moves, {illegal} of them illegal.")
    assert not illegal
    return observe(games)


def find_a_bad_value(batch):
    bad = batch.clone()
    bad["observation"][17, 5, 3, 0] = 9
    print(f"A planted fault: {observation.check(bad)}")


def travel(batch):
    file = io.BytesIO()
    torch.save(observation.to("cuda:7", torch.float16), file)
    file.seek(0)
    loaded = torch.load(file)
    here = loaded.to("cpu")
    print(f"Cast and saved for a GPU that this machine need not have, then loaded:\n{loaded}")
    print(f"On the CPU it contains the last boards: {here.is_in(here.encode(batch))}")


if __name__ == "__main__":
    torch.manual_seed(0)
    boards = play()
    find_a_bad_value(boards)
    travel(boards)
