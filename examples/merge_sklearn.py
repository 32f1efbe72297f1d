"""
Merge saved scikit-learn models
===============================

Five teams have each saved a model that knows four of the ten digits. We merge the models into one
classifier, with no retraining, and ask which of them decided a hard case. Then we wrap the merge as
an estimator, for `Pipeline` and `GridSearchCV`.

The handwritten digits are by Alpaydin and Kaynak (UCI Machine Learning Repository, CC BY 4.0).
"""

import tempfile
from pathlib import Path
from typing import Any, Self

import matplotlib.pyplot as plt
import numpy as np
import skops.io
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.datasets import load_digits
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer

import ctmc_jax as cj

# %%
# The models
# ----------
# This step stands in for your own models. They may be of any kind that has `classes_` and
# `predict_proba`, and their classes may be integers or strings. Every model must share a class with
# another, so that together they link all the classes.
#
# We save them with `skops <https://skops.readthedocs.io>`_, which loads only the types that you
# trust. A pickle or joblib file can run any code when it is loaded. For other kinds of model, read
# what `skops.io.get_untrusted_types` lists, and add it to `trusted`.

images, digits = load_digits(return_X_y=True)
x_train, x_test, y_train, y_test = train_test_split(images / 16, digits, random_state=0)
teams = {
    "logistic 0123": (LogisticRegression(), [0, 1, 2, 3]),
    "forest 2345": (RandomForestClassifier(50, random_state=0), [2, 3, 4, 5]),
    "logistic 4567": (LogisticRegression(), [4, 5, 6, 7]),
    "forest 6789": (RandomForestClassifier(50, random_state=0), [6, 7, 8, 9]),
    "logistic 0189": (LogisticRegression(), [0, 1, 8, 9]),
}

with tempfile.TemporaryDirectory() as folder:
    for name, (model, known) in teams.items():
        rows = np.isin(y_train, known)
        skops.io.dump(model.fit(x_train[rows], y_train[rows]), Path(folder, f"{name}.skops"))

    models = {
        path.stem: skops.io.load(path, trusted=["sklearn.tree._tree.Tree"])
        for path in sorted(Path(folder).glob("*.skops"))
    }

# %%
# Merge them
# ----------
# `combine` needs each model's classes, and its `[rows, own classes]` probabilities for the same
# rows. Exact zeros, such as a single decision tree gives, can leave a row `NOT_UNIQUE`. :doc:`/faq`
# has the remedy.

coverage = cj.Coverage([model.classes_ for model in models.values()])
probs = [model.predict_proba(x_test) for model in models.values()]
result = cj.combine(coverage, probs=probs).check()

print("predicted:", coverage.decode(result.prediction[:12]))
print("true:     ", y_test[:12].tolist())

# %%
# With labels, you can compare the default rule, `ctmc`, with `m-mean`, which averages each class
# over the models that know it. Here the two are wrong about as often, but `ctmc` has a far lower
# log loss. These models are picked to show that, and with others `m-mean` can do as well. So
# compare the rules on your own data.
# :doc:`/evaluating` shows how to fit a weight and a temperature for each model.

comparison = cj.compare(coverage, coverage.encode(y_test), probs=probs, rules=["ctmc", "m-mean"])
cj.comparison_table(comparison).show()

# %%
# Explain one prediction
# ----------------------
# Each merged probability is a sum of one term for each model. Here are those terms for the image
# about which the ensemble is least sure.

row = int(result.probs.max(axis=1).argmin())
explanation = cj.explain(coverage, probs=[own[row] for own in probs])

print(f"image {row}: true {y_test[row]}, predicted {coverage.decode(result.prediction[row])}")
for name, model, own in zip(models, models.values(), probs, strict=True):
    print(f"{name:>14} says {model.classes_[own[row].argmax()]} ({own[row].max():.0%})")

figure = cj.plot_explanation(explanation, names=list(models))
plt.figure(figure)  # Before matplotlib 3.11, use figure.savefig instead.
plt.show()

# %%
# As an estimator
# ---------------
# This class goes wherever scikit-learn takes a classifier. A search clones its estimator, which
# would forget the models' training, so each is wrapped in `FrozenEstimator`. Search on rows that
# the models were not trained on: here half of the test images, with the other half to score on.


class MergedClassifier(ClassifierMixin, BaseEstimator):
    """Merges fitted classifiers. It learns nothing itself."""

    def __init__(self, models: list, rule: str = "ctmc", temperature: float = 1.0) -> None:
        self.models = models
        self.rule = rule
        self.temperature = temperature

    def fit(self, x: Any, y: Any = None) -> Self:
        """Finds the classes."""
        self.coverage_ = cj.Coverage([model.classes_ for model in self.models])
        self.classes_ = np.array(self.coverage_.classes)
        return self

    def predict_proba(self, x: Any) -> np.ndarray:
        """The merged probabilities, in the order of `classes_`."""
        probs = [model.predict_proba(x) for model in self.models]
        merged = cj.combine(
            self.coverage_, probs=probs, rule=self.rule, temperature=self.temperature
        )
        return np.asarray(merged.check().probs)

    def predict(self, x: Any) -> np.ndarray:
        """The most probable class."""
        return self.classes_[self.predict_proba(x).argmax(axis=1)]


merger = MergedClassifier([FrozenEstimator(model) for model in models.values()])
pipeline = Pipeline([("scale", FunctionTransformer(lambda pixels: pixels / 16)), ("merge", merger)])
grid = {"merge__rule": ["ctmc", "m-mean"], "merge__temperature": [0.5, 1.0, 2.0]}

x_search, x_score, y_search, y_score = train_test_split(
    16 * x_test, y_test, test_size=0.5, random_state=0
)
search = GridSearchCV(pipeline, grid, scoring="neg_log_loss", cv=3).fit(x_search, y_search)
accuracy = search.best_estimator_.score(x_score, y_score)
print(f"{search.best_params_} gets {accuracy:.1%} right")

# %%
# Check
# -----
# The explained answer must balance the chain that defines it, in which each model moves probability
# from each of its classes to the others. The ensemble must also get most test images right.

rates = np.zeros((coverage.num_classes, coverage.num_classes))
for domain, own in zip(coverage.domains, probs, strict=True):
    rates[np.ix_(coverage.encode(domain), coverage.encode(domain))] += own[row]
answer = np.asarray(explanation.contributions.sum(axis=0))

assert np.allclose(answer @ rates, answer * rates.sum(axis=1), atol=1e-5)
assert comparison.scores["ctmc"].top1_error < 0.1
assert accuracy > 0.85
