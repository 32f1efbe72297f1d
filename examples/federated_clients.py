"""
Merge federated clients
=======================

Eight clients each train a model on private data, in which a few digits dominate and some are
missing. A server merges their outputs, and corrects for the skew from the clients' class counts
alone. It needs no labels to do so.

The handwritten digits are by Alpaydin and Kaynak (UCI Machine Learning Repository, CC BY 4.0).
Their division among the clients is simulated.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split

import ctmc_jax as cj

# %%
# The clients
# -----------
# The server needs three things from each client, in the same order of classes:
#
# - `classes`, the labels that the client has seen;
# - `counts`, how many training rows it had of each;
# - `probs`, its model's `[rows, own classes]` probabilities for the rows to classify.

images, digits = load_digits(return_X_y=True)
x_train, x_test, y_train, y_test = train_test_split(images / 16, digits, random_state=0)

CLIENTS = 8
rng = np.random.default_rng(0)
shares = rng.dirichlet(np.full(CLIENTS, 0.2), size=10)
owner = np.array([rng.choice(CLIENTS, p=shares[digit]) for digit in y_train])

classes, counts, probs = [], [], []
for client in range(CLIENTS):
    x, y = x_train[owner == client], y_train[owner == client]
    if len(set(y)) < 2:  # A client with one class has nothing to compare.
        continue
    model = LogisticRegression().fit(x, y)
    classes.append(model.classes_)
    counts.append(np.unique_counts(y).counts)
    probs.append(model.predict_proba(x_test))

# %%
# The server
# ----------
# A model learns to favour the classes that it saw most. A `bias` of minus the logarithm of its
# counts takes that out again.

coverage = cj.Coverage(classes)
bias = [-np.log(own) for own in counts]
result = cj.combine(coverage, probs=probs, bias=bias).check()

print("predicted:", coverage.decode(result.prediction[:12]))
print("true:     ", y_test[:12].tolist())

# %%
# What the correction is worth
# ----------------------------
# The test labels serve only to score the answers. `mean` averages the clients' probabilities, and
# `m-mean` averages each class over the clients that know it.

labels, rules = coverage.encode(y_test), ["ctmc", "m-mean", "mean"]
comparisons = {
    "as trained": cj.compare(coverage, labels, probs=probs, rules=rules),
    "corrected": cj.compare(coverage, labels, probs=probs, rules=rules, bias=bias),
}
for name, comparison in comparisons.items():
    cj.comparison_table(comparison, name).show()

alone = min(np.mean(own[p.argmax(axis=1)] != y_test) for own, p in zip(classes, probs, strict=True))
print(f"The best client alone has an error of {alone:.1%}.")

# %%
# The correction helps all three rules. `ctmc` and `m-mean` are wrong about as often, and `ctmc` has
# the lower log loss. This is one division of a small data set: :doc:`/federated` uses MNIST and ten
# seeds. It also shows that a server with labelled rows of its own does better with
# `cj.fit(..., stack=True)`.

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
for client, (own, count) in enumerate(zip(classes, counts, strict=True)):
    left.scatter(own, np.full(len(own), client), s=2.5 * count, color="0.3")
left.set(title="Training rows, by area", xlabel="digit", ylabel="client", xticks=range(10))
left.margins(0.08)

for shift, (name, comparison) in zip([-0.2, 0.2], comparisons.items(), strict=True):
    errors = [100 * comparison.scores[rule].top1_error for rule in rules]
    right.bar_label(right.bar(np.arange(len(rules)) + shift, errors, 0.4, label=name), fmt="%.1f")
right.set_xticks(range(len(rules)), rules)
right.set(title="Test error", xlabel="rule", ylabel="%")
right.margins(y=0.3)
right.legend(ncols=2)
plt.show()

# %%
# Check
# -----
# The corrected ensemble must beat the uncorrected one, and every client alone.

error = np.mean(np.array(coverage.decode(result.prediction)) != y_test)
assert error < comparisons["as trained"].scores["ctmc"].top1_error < alone
