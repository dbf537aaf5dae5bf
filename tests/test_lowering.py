"""Every program can be built for a GPU and a TPU, with no float64 and no reduced-precision product."""

import re
from functools import partial

import jax
import numpy as np
import pytest
from reference import FAMILIES, TRAINERS, random_model

import jaxgmm
from jaxgmm.runtime.blocks import for_platform

X = jax.ShapeDtypeStruct((200_000, 8), np.float32)  # enough rows for every parameterisation of the pass


def assert_portable(function, *arguments):
    text = jax.export.export(jax.jit(function), platforms=["cuda", "tpu"])(*arguments).mlir_module()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert products and all("precision = [HIGHEST, HIGHEST]" in line for line in products)
    assert "xf64>" not in text and "<f64>" not in text
    assert "@jaxgmm_" not in text


@pytest.mark.parametrize("family", ["diag", "tied", "common-axes", "full"])
def test_core_functions(family):
    def everything(model, x):
        stats, models = jaxgmm.e_step(model, x, moments="scatter"), jaxgmm.stack([model, model])
        return (
            jaxgmm.rotate(jaxgmm.m_step(stats), jaxgmm.principal_axes(stats)),
            jaxgmm.m_step(jaxgmm.e_step(model, x)),
            jaxgmm.evaluate_population(models, x),
            [function(model, x) for function in (jaxgmm.log_prob, jaxgmm.responsibilities, jaxgmm.predict)],
            [function(model, x) for function in (jaxgmm.bic, jaxgmm.aic, jaxgmm.adapt)],
            jaxgmm.sample(0, model, 10),
            jaxgmm.covariances(model),
            jaxgmm.moments(model),
            jaxgmm.kl_divergence(0, model, model, 100),
            jaxgmm.quantile(jaxgmm.marginal(model, 0), jaxgmm.cdf(jaxgmm.marginal(model, 1), x[:5, 0])),
        )

    assert_portable(everything, random_model(family, k=32, columns=8), X)


@pytest.mark.parametrize(
    ("method", "family"), [("lbg", "diag"), *(("k-means++", family) for family in FAMILIES)]
)
def test_initialisation(method, family):
    assert_portable(partial(jaxgmm.start, k=32, method=method, covariance=family), jax.random.key(0), X)


@pytest.mark.parametrize(
    ("name", "options", "family"),
    [
        *((name, {}, "diag") for name in TRAINERS),
        *((name, {}, "full") for name in ("em", "swap", "gradient")),
        ("genetic", {"local": "common-axes"}, "diag"),
    ],
)
def test_trainers(name, options, family):
    trainer = jaxgmm.trainer(name, **options)
    starts = jaxgmm.stack([random_model(family, k=32, columns=8)] * trainer.num_starts)
    assert_portable(lambda starts, x: jaxgmm.run(0, trainer, starts, x), starts, X)


@pytest.mark.parametrize("name", ["likelihood", "vote", "ratio", "cohort", "cosine"])
def test_scorers(name):
    model = random_model("common-axes", k=32, columns=8)
    assert_portable(lambda model, x: jaxgmm.score([model] * 5, x, name, background=model), model, X)


def test_blocks_follow_the_platform_that_a_pass_is_lowered_for():
    def loops(platform):
        def total(x):
            return for_platform(lambda blocks: blocks.sum(lambda x, w: w @ x, x, x[:, 0], width=8), x)

        text = jax.export.export(jax.jit(total), platforms=[platform])(X).mlir_module()
        return set(re.findall(r"dynamic_slice.*-> tensor<(\d+)x8xf32>", text)), text.count("stablehlo.case")

    (on_cpu, cpu_branches), (on_gpu, gpu_branches) = loops("cpu"), loops("cuda")
    assert (on_cpu, on_gpu) == ({"8000"}, {"100032"}) and gpu_branches == cpu_branches - 1
