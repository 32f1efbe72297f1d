// An input given as factor · e^log, whose overall scale does not matter: rates, weights or a start.
#pragma once

#include "batch/rows.h"

namespace ctmc {

template <class Number>
class Scaled {
  using Real = RealIn<Number>;

 public:
  // Its value goes to `values`. With neither field it is 1.
  Scaled(Rows<Number>& rows, Scratch& scratch, Name factor, Name log, Name forcing, Number* values,
         Index width)
      : rows_(rows),
        factor_(factor),
        log_(log),
        forcing_(forcing),
        has_factor_(rows.job.value[factor]),
        has_log_(rows.job.value[log]),
        width_(width),
        values_(values),
        logs_(scratch.array<Real>(has_log_ ? width : 0)),
        units_(scratch.array<Number>(has_log_ && has_factor_ ? width : 0)) {}

  const Number* values() const { return values_; }
  const Real* logs() const { return logs_; }

  // Reads the two fields as they are. The factors are then in `values`.
  void load() {
    if (has_log_) read(rows_.job.value[log_], rows_.block, logs_, width_);
    if (has_factor_) {
      rows_.read(rows_.job.value[factor_], values_, width_);
    } else if (!has_log_) {
      fill(values_, width_, one<Number>());
    }
  }

  // Makes an entry 0, whatever was given for it.
  void ignore(Index i) {
    values_[i] = Number{};
    if (has_log_) logs_[i] = -infinity<Real>();
  }

  // Checks and multiplies them. A plain value is then 0 only if it truly is. Returns how far that
  // may have magnified an underflow. Only wide numbers can keep the scale.
  Real finish(bool keeps_scale = false) {
    Number* values = values_;
    Real total{};
    if (has_factor_) {
      const auto mantissas = [=](auto at) CTMC_LAMBDA { return mantissa_of(at(values)); };
      total = sum<Real>(0, width_, mantissas);
      rows_.good &= (total < infinity<Real>()) & (smallest<Real>(0, width_, mantissas) >= Real{});
    }
    if (has_log_) {
      const Real* logs = logs_;
      const auto illegal = [=](auto at)
                               CTMC_LAMBDA { return !(at(logs) < infinity<Pack<Real>>()); };
      rows_.good &= !anywhere<Real>(0, width_, illegal);
      top_ = keeps_scale ? Real{} : largest<Real>(0, width_, entries(logs));
      top_ = where(top_ > -infinity<Real>(), top_);
      const double resolution = log_ == kLogWeights ? kResolutionOfWeights : kResolution;
      const auto exp = rows_.exponential(logs, 0, width_, top_, resolution);
      if (has_factor_) {
        assign(units_, 0, width_, [&](auto at) CTMC_LAMBDA { return exp(at(logs)); });
        assign(values, 0, width_, [&](auto at) { return lasting_product(at(values), at(units_)); });
      } else {
        assign(values, 0, width_, [&](auto at) CTMC_LAMBDA { return exp(at(logs)); });
      }
    }
    return larger(total, constant<Real>(1));
  }

  // The values are the given ones times `top_value() · e^−top()`.
  Real top() const { return top_; }
  Number top_value() const {
    return has_log_ ? Exponential<Number>(top_, rows_.job.precise, kResolution)(top_)
                    : one<Number>();
  }

  // x times the derivative of the values by their coefficients. See derivative.py.
  template <class Place>
  CTMC_INLINE Pack<Number> by_coefficient(Place at, Pack<Number> x) const {
    if (!has_log_) return x;
    const Pack<Number> unit = at(has_factor_ ? units_ : values_);
    return where(!is_zero(unit), x * unit);
  }

  // Writes the cotangents of the two fields, or else of the forcing, given that of the values.
  void vjp(const Number* d) {
    const auto by_factor = [&](auto at) CTMC_LAMBDA { return by_coefficient(at, at(d)); };
    rows_.write_tangent(log_, [&](auto at) CTMC_LAMBDA { return at(d) * at(values_); });
    rows_.write_tangent(rows_.job.forced() ? forcing_ : factor_, by_factor);
  }

  // The transpose.
  void jvp(Number* d) {
    const Field& by_factor = rows_.job.tangent[rows_.job.forced() ? forcing_ : factor_];
    rows_.read(by_factor, d, width_);
    if (by_factor && has_log_) {
      assign(d, 0, width_, [&](auto at) CTMC_LAMBDA { return by_coefficient(at, at(d)); });
    }
    if (!rows_.job.tangent[log_]) return;
    const Real* d_logs = rows_.read(rows_.job.tangent[log_], width_);
    assign(d, 0, width_, [&](auto at) CTMC_LAMBDA {
      return at(d) + where(!is_zero(at(values_)), at(values_) * as<Number>(at(d_logs)));
    });
  }

 private:
  Rows<Number>& rows_;
  const Name factor_, log_, forcing_;
  const bool has_factor_, has_log_;
  const Index width_;
  Number* const values_;
  Real* const logs_;
  Number* const units_;  // e^log
  Real top_{};
};

}  // namespace ctmc
