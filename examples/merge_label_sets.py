"""
Merge models whose labels differ in grain
=========================================

One model says only whether a digit is round, straight or curly. Two specialists tell apart the
digits of one shape each, and a fourth model knows three digits and calls everything else "other".
No two share a label. We merge them into one classifier of all ten digits, with no retraining.

The handwritten digits are by Alpaydin and Kaynak (UCI Machine Learning Repository, CC BY 4.0).
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split

import ctmc_jax as cj

# %%
# The labels
# ----------
# Each model's config maps its output columns to labels, as `id2label` does on Hugging Face. You add
# what the broad labels mean: a `set` of classes, or `cj.REST` for all that the model leaves out.

id2label = {
    "shapes": {0: "round", 1: "straight", 2: "curly"},
    "round digits": {0: "zero", 1: "six", 2: "eight", 3: "nine"},
    "straight digits": {0: "one", 1: "four", 2: "seven"},
    "primes": {0: "other", 1: "two", 2: "three", 3: "five"},
}
meanings = {
    "round": {"zero", "six", "eight", "nine"},
    "straight": {"one", "four", "seven"},
    "curly": {"two", "three", "five"},
    "other": cj.REST,
}
classes = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]

domains = [{i: meanings.get(x, x) for i, x in own.items()} for own in id2label.values()]
coverage = cj.Coverage(domains, classes)

figure = cj.plot_coverage(coverage, names=list(id2label))
plt.figure(figure)  # Before matplotlib 3.11, use figure.savefig instead.
plt.show()

# %%
# The models
# ----------
# This step stands in for your own models. `encode` gives each row's column in one model: that of
# its class, its set or the rest, or −1 if the model does not cover it.

images, digits = load_digits(return_X_y=True)
names = np.array(classes)[digits]
x_train, x_test, y_train, y_test = train_test_split(images / 16, names, random_state=0)

probs = []
for k in range(coverage.num_classifiers):
    columns = coverage.encode(y_train, classifier=k)
    model = LogisticRegression(max_iter=1000).fit(x_train[columns >= 0], columns[columns >= 0])
    probs.append(model.predict_proba(x_test))

# %%
# Merge them
# ----------
# Each broad label's probability is shared among its classes as the other models imply.

result = cj.combine(coverage, probs=probs).check()
scores = cj.score(result, y_test)

print("predicted:", coverage.decode(result.prediction[:8]))
print("true:     ", y_test[:8].tolist())
print(f"error {scores.top1_error:.1%}, log loss {scores.log_loss:.3f}")

# %%
# Check
# -----
# Without the last model nothing tells the curly digits apart, and the status says so. The round
# digits then follow the chain rule: the probability of the shape, times that of the digit given it.

partial = cj.combine(coverage.subset([0, 1, 2]), probs=probs[:3])
round_digits = np.asarray(partial.probs)[:, coverage.encode(coverage.domains[1])]

assert np.all(partial.status == cj.Status.NOT_UNIQUE)
assert np.allclose(round_digits, probs[0][:, :1] * probs[1], atol=1e-5)
assert scores.top1_error < 0.1
