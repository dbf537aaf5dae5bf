import ast
from dataclasses import dataclass
from importlib.metadata import EntryPoint
from pathlib import Path

import jax.numpy as jnp
import jaxgmm_plugins
import pytest
from reference import clusters

import jaxgmm
from jaxgmm import registry
from jaxgmm.testing import check_scorer, check_trainer

OFFER = """
import jaxgmm
class Mine(jaxgmm.Trainer): pass
@jaxgmm.hookimpl
def {hook}({argument}):
    register({name!r}, Mine)
    {more}
"""


def offer(name="mine", hook="register_trainers", argument="register", more="pass"):
    return OFFER.format(name=name, hook=hook, argument=argument, more=more)


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def load(*sources):
        names = [f"{tmp_path.name}_{index}" for index in range(len(sources))]
        for name, source in zip(names, sources, strict=True):
            (tmp_path / f"{name}.py").write_text(source)
        return registry.Registry(EntryPoint(name, name, "jaxgmm") for name in names)

    return load


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"unknown trainer 'EM'.*common-axes, em, genetic"):
        jaxgmm.fit(clusters(), 3, trainer="EM")
    with pytest.raises(ValueError, match=r"likelihood.*vote"):
        jaxgmm.scorer("best")


@pytest.mark.parametrize(
    "broken",
    [
        "import not_there",
        "raise SystemExit",
        "def (",
        offer(hook="register_trainer"),
        offer(argument="add"),
        offer(more="1 / 0"),
        offer(name=3),
    ],
    ids=range(7),
)
def test_a_broken_plugin_is_reported_and_stops_nothing_else(load, broken):
    found = load(broken, offer("sound"))
    assert (
        list(found.trainers) == ["sound"] and len(found.problems) == 1 and "_0 is broken" in found.problems[0]
    )
    with pytest.raises(ValueError, match="is broken"):
        found.create("trainer", "mine", {})


def test_two_plugins_with_one_name_are_an_error(load):
    found = load(offer(), offer(), offer("other"))
    with pytest.raises(ValueError, match=r"claimed by both .*_0 and .*_1"):
        found.create("trainer", "mine", {})
    assert isinstance(found.create("trainer", "other", {}), jaxgmm.Trainer)


def test_registering_again_replaces_only_one_s_own_entry(monkeypatch):
    own = registry.Registry([EntryPoint("em", "jaxgmm_plugins.em", "jaxgmm")])
    monkeypatch.setattr(registry, "plugins", lambda: own)
    for _ in range(2):
        defined = type("Mine", (jaxgmm.Trainer,), {})
        jaxgmm.register_trainer("mine", defined)
        assert type(jaxgmm.trainer("mine")) is defined
    with pytest.raises(ValueError, match=r"belongs to jaxgmm_plugins\.em"):
        jaxgmm.register_trainer("em", defined)


def test_options_that_would_reuse_the_wrong_compilation_are_refused():
    class Hidden(jaxgmm.Trainer):
        def __init__(self):
            self.rate = 0.5

    with pytest.raises(ValueError, match="'rate' must be a field"):
        jaxgmm.trainer(Hidden())
    with pytest.raises(ValueError, match="instance"):
        jaxgmm.trainer(Hidden)


def test_the_contract_catches_a_scorer_that_ignores_weights():
    @dataclass(frozen=True)
    class Unweighted(jaxgmm.Scorer):
        def score(self, models, x, weights, background):
            return jaxgmm.log_prob(models, x).mean(1)

    with pytest.raises(AssertionError, match="ignore rows that have no weight"):
        check_scorer(Unweighted())


@pytest.mark.filterwarnings("ignore:.*non-finite")
def test_the_contract_catches_a_trainer_that_breaks_down():
    @dataclass(frozen=True)
    class Broken(jaxgmm.Trainer):
        def update(self, key, stats):
            return stats.model.replace(means=jnp.sqrt(-1 - stats.model.means**2))

    with pytest.raises(AssertionError, match="finite"):
        check_trainer(Broken())


def imports(folder):
    for path in Path(folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)


def test_imports_point_one_way():
    root, public = Path(jaxgmm.__file__).parent, {f"jaxgmm.{name}" for name in jaxgmm.__all__}
    assert {name for name in imports(jaxgmm_plugins.__path__[0]) if name.startswith("jaxgmm.")} <= public
    assert not [name for name in imports(root) if name.startswith("jaxgmm_plugins")]
    layers = ["runtime", "core", "data", "fitting", "speakers", "cli"]
    for level, layer in enumerate(layers[:-1], 1):
        higher = tuple(f"jaxgmm.{name}" for name in layers[level:])
        assert not [name for name in imports(root / layer) if name.startswith(higher)], layer
    assert not {"jaxgmm.registry", "jaxgmm.protocols"} & set(imports(root / "core"))
    private = ("jaxgmm.runtime", "jaxgmm.core", "jaxgmm.data", "jaxgmm.fitting", "jaxgmm.cli")
    assert not [name for name in imports(root / "speakers") if name.startswith(private)]
