"""The public face of the distributions over a spec's members."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, Generic

from torch import Generator, Tensor
from torch.distributions import Distribution
from typing_extensions import TypeVar

from tensorspecs.core.shapes import ShapeLike

#: The class of the actions: Tensor for a leaf, and that of its samples for a container.
Action = TypeVar("Action", covariant=True, default=Any)


class ActionDistribution(Distribution, ABC, Generic[Action]):
    """What `distribution` and `nn.Head` return: a torch distribution over the members of a spec.

    It is named for use in annotations, and is neither built directly nor derived from. Each row of
    the batch is one event, and `torch.distributions.kl_divergence` takes two of one spec.

    That of a Composite, a Tuple or a OneOf gives the distribution of an entry as `policy["a"]` or
    `policy["a", "b"]`, and that of a lazy stack the distribution of a member as `policy[0]`.

    Attributes:
        probs: Of categories, the probability of each, laid out as a mask is. Of a Binary, the
            probability of a one.
        logits: The logarithms of those, but -10,000 in place of `-inf`. Of a Binary, the log-odds.
        loc: Of a Bounded or an Unbounded, the mean of the Normal before any squashing.
        scale: The standard deviation of that Normal.

    Example:
        >>> import tensorspecs as ts
        >>> spec = ts.Composite(move=ts.Categorical(2), aim=ts.Bounded(-90, 90, (1,)))
        >>> policy = ts.distribution(spec, torch.zeros(4))
        >>> isinstance(policy, ts.ActionDistribution)
        True
        >>> policy["move"].probs, policy["aim"].scale
        (tensor([0.5000, 0.5000]), tensor([1.]))
    """

    @abstractmethod
    def sample(  # type: ignore[override]
        self, sample_shape: ShapeLike = (), *, generator: Generator | None = None
    ) -> Action:
        """Draw actions, without a gradient.

        Args:
            sample_shape: Leading dims, which come before the batch dims.
            generator: The source of randomness, on the device of the params.

        Returns:
            Members of the spec that the mask allows, or the fallback where it allows nothing.

        Example:
            >>> import tensorspecs as ts
            >>> policy = ts.distribution(ts.Categorical(3), torch.zeros(3), [False, False, True])
            >>> policy.sample((4,), generator=torch.Generator().manual_seed(0))
            tensor([2, 2, 2, 2])
        """

    @abstractmethod
    def rsample(  # type: ignore[override]
        self, sample_shape: ShapeLike = (), *, generator: Generator | None = None
    ) -> Action:
        """Draw actions through which a gradient flows to the params.

        Args:
            sample_shape: Leading dims, which come before the batch dims.
            generator: The source of randomness, on the device of the params.

        Returns:
            Actions as from `sample`. The gradient of their `log_prob`, or of a copy's, stays right
            where the squash saturates.

        Raises:
            NotImplementedError: If some part of the spec is discrete, as `has_rsample` tells.

        Example:
            >>> import tensorspecs as ts
            >>> params = torch.zeros(2, requires_grad=True)  # a mean and a log-scale
            >>> ts.distribution(ts.Unbounded(1), params).rsample().sum().backward()
            >>> params.grad[0]
            tensor(1.)
        """

    @property
    @abstractmethod
    def mode(self) -> Action:  # type: ignore[override]
        """The action for evaluation: the likeliest category, and the squashed mean of a Normal."""

    @property
    def deterministic_sample(self) -> Action:
        """The mode, under the name that TorchRL asks for."""
        return self.mode

    @abstractmethod
    def log_prob(self, value: Any) -> Tensor:
        """The log-probability of actions, or their log-density if they are continuous.

        Args:
            value: Actions whose leading dims broadcast with the batch dims.

        Returns:
            One number for each action, summed over its elements and entries. It is `-inf` for an
            action that is forbidden or no member.

        Example:
            >>> import tensorspecs as ts
            >>> policy = ts.distribution(ts.Categorical(3), torch.zeros(3), [True, False, True])
            >>> policy.log_prob(torch.tensor([0, 1]))
            tensor([-0.6931,    -inf])
        """

    def log_probs(self, value: Any) -> Any:
        """The terms of `log_prob`, entry by entry.

        Args:
            value: As for `log_prob`.

        Returns:
            For a Composite, a Tuple or a OneOf, a TensorDict that is nested as the spec is. A
            branch that is not chosen has 0. For a leaf or a lazy stack, the tensor of `log_prob`.

        Example:
            >>> import tensorspecs as ts
            >>> spec = ts.Composite(move=ts.Categorical(4), jump=ts.Categorical(2))
            >>> policy = ts.distribution(spec, torch.zeros(6))
            >>> terms = policy.log_probs(policy.sample())
            >>> terms["move"].exp(), terms["jump"].exp()
            (tensor(0.2500), tensor(0.5000))
        """
        return self.log_prob(value)

    @abstractmethod
    def entropy(self, unit: bool = False) -> Tensor:
        """The entropy in nats.

        Args:
            unit: Measure each float that has two bounds or limits as if they were -1 and 1. As a
                bonus, the result then favours no branch of a OneOf for the unit of its action.

        Returns:
            One number for each row of the batch.

        Raises:
            SpecError: If a mask or params are functions of earlier entries, or a Permutation has
                more than 8 items. Use `given` then.

        Example:
            >>> import tensorspecs as ts
            >>> ts.distribution(ts.Categorical(3), torch.zeros(3), [True, False, True]).entropy()
            tensor(0.6931)
            >>> policy = ts.distribution(ts.Bounded(0, 1000, (1,)), torch.zeros(2))
            >>> policy.entropy(), policy.entropy(unit=True)
            (tensor(6.8844), tensor(0.6698))
        """

    def given(self, value: Any) -> "ActionDistribution[Action]":
        """The distribution in which all functions of earlier entries are evaluated at one action.

        Args:
            value: Actions whose leading dims broadcast with the batch dims.

        Returns:
            A distribution that has an entropy, KL divergences and all its parts. For sampled
            actions, the first two are unbiased estimates of the policy's, and so are their
            gradients. A Permutation likewise takes its earlier items from the action. Without
            one, and without functions, it is this distribution.

        Example:
            >>> import tensorspecs as ts
            >>> spec = ts.Composite(unit=ts.Categorical(2), target=ts.Categorical(2))
            >>> reach = torch.tensor([[True, True], [False, True]])
            >>> mask = {"target": lambda earlier: reach[earlier["unit"]]}
            >>> policy = ts.distribution(spec, torch.zeros(4), mask)
            >>> policy.given({"unit": 1, "target": 1})["target"].probs
            tensor([0., 1.])
        """
        return self

    if TYPE_CHECKING:  # only the distributions of some kinds have these, which a type cannot tell

        def __getitem__(self, key: Any) -> "ActionDistribution": ...
        @property
        def probs(self) -> Tensor: ...
        @property
        def logits(self) -> Tensor: ...
        @property
        def loc(self) -> Tensor: ...
        @property
        def scale(self) -> Tensor: ...
