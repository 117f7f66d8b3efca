"""A board game whose `info["action_mask"]` has the free squares.

python examples/ppo.py tictactoe:TicTacToe-v0
"""

import gymnasium as gym
import numpy as np


class TicTacToe(gym.Env):
    """Against a random player, who starts half of the games. A win earns 1 and a loss -1."""

    observation_space = gym.spaces.MultiDiscrete([3] * 9, start=[-1] * 9)
    action_space = gym.spaces.Discrete(9)
    SQUARES = np.arange(9).reshape(3, 3)
    LINES = np.vstack([SQUARES, SQUARES.T, [0, 4, 8], [2, 4, 6]])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.board = np.zeros(9, dtype=np.int64)
        if self.np_random.random() < 0.5:
            self.play(self.np_random.integers(9), -1)
        return self.board.copy(), {"action_mask": self.board == 0}

    def play(self, square, player):
        if self.board[square]:
            raise ValueError(f"illegal move: square {square} is taken")
        self.board[square] = player
        return player if 3 * player in self.board[self.LINES].sum(1) else 0

    def step(self, action):
        winner = self.play(action, 1)
        if not winner and not self.board.all():
            winner = self.play(self.np_random.choice(np.flatnonzero(self.board == 0)), -1)
        over = bool(winner or self.board.all())
        return self.board.copy(), float(winner), over, False, {"action_mask": self.board == 0}


gym.register("TicTacToe-v0", TicTacToe, disable_env_checker=True)
