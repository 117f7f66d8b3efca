"""The agents of a PettingZoo environment as one batch."""

from tensorspecs.interop.team.team import Team

__all__ = ["Team"]
