// An input given as factor · e^log, as a jet. Each field holds it and then each of its directions.
#pragma once

#include "batch/rows.h"
#include "dense/jets.h"

namespace ctmc {

template <class Number>
class JetInput {
  using Real = RealIn<Number>;

 public:
  // `log` is `kNames` for an input that has no logarithms.
  JetInput(Rows<Number>& rows, Scratch& scratch, Name factor, Name log, Index order, Index width)
      : values(Jet<Number>::of(scratch, Index{1} << order, 1, width)),
        rows_(rows),
        factor_(factor),
        log_(log),
        has_log_(log != kNames && rows.job.value[log]),
        order_(order),
        width_(width),
        factors_(scratch.array<Real>((1 + order) * width)),
        logs_(scratch.array<Real>((1 + order) * width)),
        cotangent_(scratch.array<Number>(width)),
        units_(Jet<Number>::of(scratch, values.parts, 1, width)) {
    fill(factors_, (1 + order) * width);
    fill(logs_, (1 + order) * width);
    units_.clear();
    fill(units_[0], width, one<Number>());
  }

  const Jet<Number> values;

  void load() {
    if (has_log_) read(rows_.job.value[log_], rows_.block, logs_, (1 + order_) * width_);
    if (rows_.job.value[factor_]) {
      read(rows_.job.value[factor_], rows_.block, factors_, (1 + order_) * width_);
    } else {
      fill(factors_, width_, constant<Real>(1));
    }
  }

  // Makes an entry a constant 0, whatever was given for it.
  void ignore(Index i) {
    for (Index j = 0; j <= order_; j++) factors_[j * width_ + i] = logs_[j * width_ + i] = Real{};
  }

  // Checks and multiplies the fields. A plain value is then 0 only if it truly is. Returns how far
  // its product with another may magnify an underflow.
  Real finish() {
    const Real most = kPlain<Number> ? constant<Real>(kLargestPlainLog) : infinity<Real>();
    rows_.good &= !anywhere<Real>(0, width_, [&](auto at) CTMC_LAMBDA {
      const auto factor = at(factors_);
      return !((factor >= 0) & (factor < infinity<Pack<Real>>()) & (at(logs_) < packed(most)));
    });
    if (has_log_) assign(units_[0], 0, width_, [&](auto at) { return exponential(at(logs_)); });
    assign(values[0], 0, width_, [&](auto at) CTMC_LAMBDA {
      return lasting_product(as<Number>(at(factors_)), at(units_[0]));
    });
    for (Index s = 1; s < values.parts; s++) differentiate(s);
    if constexpr (!kPlain<Number>) return Real{};
    const auto units = [&](auto at) CTMC_LAMBDA { return rounded(at(units_[0])); };
    return (larger(largest<Real>(0, width_, entries(factors_)), Real{}) + 1) *
           (larger(largest<Real>(0, width_, units), Real{}) + 1);
  }

  // Calls `write(field, top part)` with each field's cotangent, given that of the values.
  template <class Write>
  void vjp(Jet<Number> d, Write write) {
    for (const Name name : {factor_, log_}) {
      if (name == kNames || !rows_.job.tangent[name]) continue;
      const Jet<Number> by = name == factor_ ? units_ : values;
      assign(cotangent_, 0, width_, [&](auto at) { return product_at(at, d.parts - 1, d, by); });
      write(rows_.job.tangent[name], cotangent_);
    }
  }

 private:
  static constexpr double kLargestPlainLog = kExponentBias<Real> * kLn2 / 2;
  static constexpr double kLeastLog = -1e90, kLeastWhole = 0x1p50;

  // A wide result takes no logarithm for a mask, as nothing here is divided by a rate.
  CTMC_INLINE Pack<Number> exponential(Pack<Real> x) const {
    using Reals = Pack<Real>;
    const Exponential<Pack<Number>> exp(Reals{}, rows_.job.precise, kLeastWhole);
    if constexpr (kPlain<Number>) {
      return exp(x);
    } else {
      const Pack<Number> vast{constant<Reals>(1), larger(x, constant<Reals>(kLeastLog)) / kLn2};
      return select((x < -kLeastWhole) & (x > -infinity<Reals>()), vast, exp(x));
    }
  }

  // Finds a part from those before it.
  void differentiate(Index s) {
    const Index first = __builtin_ctzll(s);
    each<Number>(0, width_, [&](auto at) CTMC_LAMBDA {
      const auto along = [&](const Real* field, Index j)
                             CTMC_LAMBDA { return as<Number>(at(field + (j + 1) * width_)); };
      const auto unit =
          where(!is_zero(at(units_[0])), at(units_[s & (s - 1)]) * along(logs_, first));
      auto value = unit * as<Number>(at(factors_));
      for (Index j = first; j < order_; j++) {
        if ((s >> j & 1) != 0) value += at(units_[s ^ Index{1} << j]) * along(factors_, j);
      }
      at.store(units_[s], unit);
      at.store(values[s], value);
    });
  }

  Rows<Number>& rows_;
  const Name factor_, log_;
  const bool has_log_;
  const Index order_, width_;
  Real *const factors_, *const logs_;
  Number* const cotangent_;
  const Jet<Number> units_;  // e^log
};

}  // namespace ctmc
