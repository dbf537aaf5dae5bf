"""Trainers, scorers and embedders by name. Plugins are found at the first look-up, never on import."""

import inspect
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial
from importlib.metadata import EntryPoint, entry_points
from typing import Any

import pluggy

from jaxgmm.protocols import Scorer, Trainer, check_options

hookspec = pluggy.HookspecMarker("jaxgmm")
# The decorator that marks a plugin module's functions as its hooks.
hookimpl = pluggy.HookimplMarker("jaxgmm")

# The type of a hook's argument, which is called as ``register(name, factory)``.
Register = Callable[[str, Callable[..., Any]], None]
THIS_PROCESS = "this process"


class Hooks:
    """The hooks that a plugin module may implement, each marked with ``jaxgmm.hookimpl``."""

    @hookspec
    def register_trainers(self, register: Register) -> None:
        """Call ``register(name, factory)`` for each trainer; ``factory(**options)`` returns a ``Trainer``."""

    @hookspec
    def register_scorers(self, register: Register) -> None:
        """Call ``register(name, factory)`` for each scorer; ``factory(**options)`` returns a ``Scorer``."""

    @hookspec
    def register_embedders(self, register: Register) -> None:
        """Call ``register(name, factory)`` for each embedder, a ``jaxgmm.speakers.Embedder``."""


@dataclass(frozen=True)
class Entry:
    """A registered trainer, scorer or embedder.

    Attributes:
        factory: what makes an instance from the options; usually the class.
        origin: the module and the distribution that registered it, or "this process".
    """

    factory: Callable[..., Any]
    origin: str


class Registry:
    """Plugins by name. :func:`jaxgmm.plugins` gives the registry that is in use.

    Args:
        points: the entry points of the plugins to load. One that fails does not affect the others.

    Attributes:
        trainers: an :class:`Entry` for each trainer's name.
        scorers: the same for scorers.
        embedders: the same for embedders.
        problems: a message for each plugin that failed to load, and each name that two plugins claim.
    """

    def __init__(self, points: Iterable[EntryPoint] = ()) -> None:
        self.trainers: dict[str, Entry] = {}
        self.scorers: dict[str, Entry] = {}
        self.embedders: dict[str, Entry] = {}
        self.problems: list[str] = []
        self._tables = {"trainer": self.trainers, "scorer": self.scorers, "embedder": self.embedders}
        self._clashes: dict[tuple[str, str], str] = {}
        for point in points:
            origin = f"{point.value} ({point.dist.name})" if point.dist else point.value
            try:
                offers = _offers(point.load())
            except (Exception, SystemExit) as error:
                self.problems.append(f"plugin {origin} is broken: {type(error).__name__}: {error}")
                continue
            for kind, name, factory in offers:
                self._add(kind, name, Entry(factory, origin))

    def _add(self, kind: str, name: str, entry: Entry) -> None:
        holder = self._tables[kind].setdefault(name, entry)
        if holder.factory is not entry.factory:
            clash = f"the {kind} name {name!r} is claimed by both {holder.origin} and {entry.origin}"
            self._clashes[kind, name] = clash
            self.problems.append(clash)

    def register(self, kind: str, name: str, factory: Callable[..., Any]) -> None:
        """Add a factory, or replace one that this method added.

        Args:
            kind: "trainer", "scorer" or "embedder".
            name: the name to look it up by.
            factory: called with the options as keywords, to make an instance.

        Raises:
            ValueError: if an installed plugin has the name.
        """
        _check_offer(kind, name, factory)
        holder = self._tables[kind].get(name)
        if holder is not None and holder.origin != THIS_PROCESS:
            raise ValueError(f"the {kind} name {name!r} belongs to {holder.origin}; choose another")
        self._tables[kind][name] = Entry(factory, THIS_PROCESS)

    def create(self, kind: str, name: str, options: dict[str, Any]) -> Any:
        """Make an instance by name.

        Args:
            kind: "trainer", "scorer" or "embedder".
            name: a registered name.
            options: the factory's keyword arguments.

        Returns:
            What the factory returns.

        Raises:
            ValueError: if the name is unknown or claimed twice, or the options do not suit the factory.
        """
        if clash := self._clashes.get((kind, name)):
            raise ValueError(f"{clash}; uninstall one of them")
        if name not in self._tables[kind]:
            names = ", ".join(sorted(self._tables[kind]))
            known = f"the known ones are {names}" if names else f"no {kind} is installed: install its package"
            raise ValueError("; ".join([f"unknown {kind} {name!r}; {known}", *self.problems]))
        factory = self._tables[kind][name].factory
        signature = inspect.signature(factory)
        try:
            signature.bind(**options)
        except TypeError as error:
            offered = ", ".join(signature.parameters) or "none"
            raise ValueError(f"{kind} {name!r}: {error}; its options are {offered}") from None
        return factory(**options)


def _check_offer(kind: str, name: str, factory: Callable[..., Any]) -> None:
    if not isinstance(name, str) or not name or not callable(factory):
        raise ValueError(f"each {kind} is registered with a name and a class; got {name!r} and {factory!r}")


def _offers(plugin: object) -> list[tuple[str, str, Callable[..., Any]]]:
    """All that one plugin registers. It has a manager to itself, so that its faults touch no other."""
    manager = pluggy.PluginManager("jaxgmm")
    manager.add_hookspecs(Hooks)
    manager.register(plugin)
    manager.check_pending()
    offers = []

    def register(kind: str, name: str, factory: Callable[..., Any]) -> None:
        _check_offer(kind, name, factory)
        offers.append((kind, name, factory))

    manager.hook.register_trainers(register=partial(register, "trainer"))
    manager.hook.register_scorers(register=partial(register, "scorer"))
    manager.hook.register_embedders(register=partial(register, "embedder"))
    return offers


@cache
def plugins() -> Registry:
    """The installed trainers, scorers and embedders, and any problems in loading them.

    The first call loads the entry points of the group ``jaxgmm``, and gives a ``RuntimeWarning`` for each
    problem. Later calls return the same object.

    Returns:
        A :class:`~jaxgmm.registry.Registry`, with ``trainers``, ``scorers``, ``embedders`` and ``problems``.

    Example:
        >>> "genetic" in jaxgmm.plugins().trainers
        True
        >>> jaxgmm.plugins().scorers["vote"].origin
        'jaxgmm_plugins.vote (jaxgmm)'
    """
    registry = Registry(entry_points(group="jaxgmm"))
    for problem in registry.problems:
        warnings.warn(problem, RuntimeWarning, stacklevel=2)
    return registry


def resolve(kind: str, base: type, choice: Any, options: dict[str, Any]) -> Any:
    """The instance that a name and its options make, or the instance given."""
    if options and not isinstance(choice, str):
        raise ValueError(f"options go with the {kind}'s name, not with an instance")
    plugin = plugins().create(kind, choice, options) if isinstance(choice, str) else choice
    if not isinstance(plugin, base):
        raise ValueError(f"{kind} must be a name or an instance of {base.__name__}; got {plugin!r}")
    check_options(plugin)  # type: ignore[arg-type]
    return plugin


def trainer(name: str | Trainer, /, **options: Any) -> Trainer:
    """Make a trainer by name, with options.

    Args:
        name: one of ``plugins().trainers``. An instance is checked and returned, and takes no options.
        **options: the fields of the trainer's class.

    Returns:
        A :class:`Trainer`, to pass as ``trainer=`` to a fit.

    Raises:
        ValueError: if the name or an option is unknown, in which case the message lists the known ones; or if
            two plugins claim the name, or an option is not hashable.

    Example:
        >>> jaxgmm.trainer("genetic", population=16).population
        16
    """
    return resolve("trainer", Trainer, name, options)


def scorer(name: str | Scorer, /, **options: Any) -> Scorer:
    """Make a scorer by name, with options.

    Args:
        name: one of ``plugins().scorers``. An instance is checked and returned, and takes no options.
        **options: the fields of the scorer's class.

    Returns:
        A :class:`Scorer`, to pass as ``scorer=`` to :func:`score` or :func:`score_many`.

    Raises:
        ValueError: if the name or an option is unknown, in which case the message lists the known ones; or if
            two plugins claim the name, or an option is not hashable.

    Example:
        >>> jaxgmm.scorer("likelihood", missing=True).missing
        True
    """
    return resolve("scorer", Scorer, name, options)


def register_trainer(name: str, factory: Callable[..., Trainer]) -> None:
    """Name a trainer in this process, without packaging it. Registering the name again replaces it.

    Args:
        name: the name for :func:`trainer`, and for ``trainer=`` in a fit.
        factory: a subclass of :class:`Trainer`, or a function that makes an instance from keyword options.

    Raises:
        ValueError: if an installed plugin has the name.

    Example:
        >>> class PlainEM(jaxgmm.Trainer):
        ...     def update(self, key, stats):
        ...         return jaxgmm.m_step(stats)
        >>> jaxgmm.register_trainer("plain-em", PlainEM)
        >>> jaxgmm.trainer("plain-em")
        PlainEM()
        >>> del jaxgmm.plugins().trainers["plain-em"]  # frees the name
    """
    plugins().register("trainer", name, factory)


def register_scorer(name: str, factory: Callable[..., Scorer]) -> None:
    """Name a scorer in this process, without packaging it. Registering the name again replaces it.

    Args:
        name: the name for :func:`scorer`, and for ``scorer=`` in :func:`score`.
        factory: a subclass of :class:`Scorer`, or a function that makes an instance from keyword options.

    Raises:
        ValueError: if an installed plugin has the name.

    Example:
        >>> class Total(jaxgmm.Scorer):
        ...     def score(self, models, x, weights, background):
        ...         return (jaxgmm.log_prob(models, x) * weights[None]).sum(1)
        >>> jaxgmm.register_scorer("total", Total)
        >>> jaxgmm.scorer("total")
        Total()
        >>> del jaxgmm.plugins().scorers["total"]  # frees the name
    """
    plugins().register("scorer", name, factory)
