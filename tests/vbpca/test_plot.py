import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import gaussjax as gj
from gaussjax import plot, vbpca
from gaussjax.sklearn import VBPCA
from tests.vbpca.tables import bishop_example, low_rank


@pytest.fixture(autouse=True)
def _no_windows():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def test_hinton_shows_size_as_area_and_names_as_text():
    names = [r"cost in $\nonsense$", "$1 to $2"]
    ax = plot.hinton([[4, -1], [0, 2]], feature_names=names)
    ax.figure.canvas.draw()
    (squares,) = ax.collections
    boxes = [path.get_extents() for path in squares.get_paths()]
    assert_allclose([box.width**2 / boxes[0].width ** 2 for box in boxes], [1, 0.25, 0, 0.5])
    assert boxes[1].contains(1, 0)
    assert_allclose(squares.get_facecolor()[[0, 1, 3], 0], [1, 0, 1])
    assert [label.get_text() for label in ax.get_yticklabels()] == names
    with pytest.raises(ValueError, match="feature_names"):
        plot.hinton(np.eye(3), feature_names=names)


def test_pictures_of_a_fit():
    fit = vbpca.fit(bishop_example(), 9)
    assert len(plot.hinton(fit.model).collections[0].get_paths()) == 10 * 4
    assert [bar.get_height() > 1 for bar in plot.relevance(fit.model).patches] == [True] * 4
    assert_allclose(plot.bound(fit).lines[0].get_ydata(), fit.elbo_trace[: int(fit.n_iter)])


def test_pictures_of_an_estimator_do_not_depend_on_a_columns_unit():
    def squares(factor):
        frame = pd.DataFrame(low_rank(300, 6, 2) * [1, 1, factor, 1, 1, 1], columns=list("abcdef"))
        pca = VBPCA(noise="diagonal").fit(frame)
        ax = plot.hinton(pca)
        assert [label.get_text() for label in ax.get_yticklabels()] == list("abcdef")
        assert len(plot.relevance(pca).patches) == 2
        assert_allclose(plot.bound(pca).lines[0].get_ydata(), pca.elbo_trace_)
        assert_allclose(ax.collections[0].get_facecolor()[:, 0], pca.components_.T.ravel() > 0)
        return [path.vertices for path in ax.collections[0].get_paths()]

    assert_allclose(squares(100), squares(1), atol=1e-3)
    with pytest.raises(ValueError, match="call its fit first"):
        plot.hinton(VBPCA())


def test_an_ellipse_holds_its_probability():
    mean, cov = np.array([1.0, 5, -2]), np.array([[4, 2, -2], [2, 3, 0], [-2, 0, 2.0]])
    ax = plot.ellipses(gj.Gaussian([mean, -mean], cov), (2, 0), probability=0.8)
    points = np.random.default_rng(0).multivariate_normal(mean, cov, 20_000)[:, [2, 0]]
    assert len(ax.patches) == 2
    inside = ax.patches[0].contains_points(ax.transData.transform(points), radius=0)
    assert_allclose(inside.mean(), 0.8, atol=0.015)
