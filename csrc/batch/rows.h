// The block of rows that a routine is solving: its inputs as numbers, and its outputs and status.
#pragma once

#include "batch/fields.h"
#include "batch/scratch.h"

namespace ctmc {

template <class Number>
class Rows {
  using Real = RealIn<Number>;

 public:
  Rows(const Job& job, Scratch& scratch, Index widest)
      : job(job), buffer_(scratch.array<Real>(widest)) {}

  const Job& job;
  Block block = nullptr;
  // In plain numbers, whether the answer can be trusted. In wide ones, whether the input is legal.
  Mask<Real> good{};
  // The largest mask less its top, or −∞. Only wide numbers have masks.
  Real largest_mask{};

  void begin(Block rows) {
    block = rows;
    good = everywhere<Real>(true);
    largest_mask = -infinity<Real>();
  }

  // The exponential for the `logs` from `begin` to `end`, whose largest is `top`.
  CTMC_INLINE Exponential<Pack<Number>> exponential(const Real* logs, Index begin, Index end,
                                                    Real top, double resolution = kResolution) {
    if constexpr (!kPlain<Number>) {
      const auto lowest = constant<Pack<Real>>(job.precise ? Limits<double>::lowest()
                                                           : Limits<float>::lowest());
      const auto none = -infinity<Pack<Real>>();
      largest_mask = larger(largest_mask, largest<Real>(begin, end, [&](auto at) CTMC_LAMBDA {
        const auto gap = at(logs) - packed(top);
        return select((gap < -resolution) & (at(logs) > none), larger(gap, lowest), none);
      }));
    }
    return {packed(top), job.precise, resolution};
  }

  // Plain numbers leave a row that is not good for wider ones to overwrite.
  Mask<Real> done() const { return good | everywhere<Real>(!kPlain<Number>); }
  bool hopeless() const { return !any(done()); }

  Lookahead lookahead(const Field& field) const {
    return {job, field, block[kRows<Number> - 1] + 1, kRows<Number>};
  }

  // The field, until the next is read or written.
  const Real* read(const Field& field, Index width) {
    ctmc::read(field, block, buffer_, width);
    return buffer_;
  }

  void read(const Field& field, Number* to, Index width) {
    if constexpr (kPlain<Number>) {
      ctmc::read(field, block, to, width);
    } else {
      assign(to, 0, width, [from = read(field, width)](auto at) { return as<Number>(at(from)); });
    }
  }

  // Writes `term(at)` to an output, or `invalid` in an invalid row.
  template <class Term>
  CTMC_INLINE void write(Name name, Term term, double invalid = Limits<double>::quiet_NaN()) {
    write(job.value[name], term, invalid);
  }

  // Writes the number `term(at)` as a tangent, or 0 in an invalid row. A vast tangent saturates, so
  // that a sum of several is finite, and so that 0 times it is 0.
  template <class Term>
  CTMC_INLINE void write_tangent(Name name, Term term) {
    const double bound = job.precise ? 0x1p1016 : 0x1p120;
    Pack<Real> spoilt{};
    const auto saturated = [&](auto at) CTMC_LAMBDA {
      const Pack<Real> tangent = at.only(rounded(term(at)));
      spoilt += tangent * 0;
      return kSingle<Real> ? tangent : clamp(tangent, bound);
    };
    write(job.tangent[name], saturated, 0);
    if constexpr (kPlain<Number>) {
      good &= is_zero(sum<Real>(0, kPackSize<Real>, [&](auto /*at*/) { return spoilt; }));
    }
  }

  // Writes a distribution, its logarithms and the status.
  void write_distribution(const Number* probs, Mask<Real> several) {
    const bool precise = job.precise;
    write(kProbs, [=](auto at) CTMC_LAMBDA { return rounded(at(probs)); });
    write(kLogProbs, [=, of_zero = packed(largest_mask)](auto at) CTMC_LAMBDA {
      const auto log = logarithm(at(probs), precise);
      return kPlain<Number> ? log : select(is_zero(at(probs)), of_zero, log);
    });
    const Real status = where(several, constant<Real>(static_cast<int>(Status::kNotUnique)));
    write_one(kStatus, status, static_cast<int>(Status::kInvalidInput));
  }

  void write_one(Name name, Real value, double invalid) {
    value = select(good, value, constant<Real>(invalid));
    for (const Part& part : job.value[name].parts) ctmc::write(part, block, &value, 0, 1);
  }

  // Writes the tangents of a distribution, given d_probs before `d_total` is taken out of it.
  void jvp_distribution(const Number* probs, const Number* d_probs, Number d_total) {
    const auto shift = packed(d_total);
    write_tangent(kProbs, [=](auto at) CTMC_LAMBDA { return at(d_probs) - at(probs) * shift; });
    write_tangent(kLogProbs, [=](auto at) CTMC_LAMBDA {
      return where(!is_zero(at(probs)), at(d_probs) * reciprocal(at(probs)) - shift);
    });
  }

  // Reads ∂L/∂probs, through the logarithms too.
  void vjp_distribution(const Number* probs, Number* d_probs, Index width) {
    read(job.tangent[kProbs], d_probs, width);
    if (!job.tangent[kLogProbs]) return;
    const Real* by_log = read(job.tangent[kLogProbs], width);
    assign(d_probs, 0, width, [=](auto at) CTMC_LAMBDA {
      const auto p = at(probs);
      return at(d_probs) + where(!is_zero(p), as<Number>(at(by_log)) * reciprocal(p));
    });
  }

 private:
  // A piece at a time, which stays in the first cache until it is written.
  template <class Term>
  CTMC_INLINE void write(const Field& field, Term term, double invalid) {
    constexpr Index piece = 64 * kPackSize<Real>;
    const auto shown = packed_mask<Real>(good);
    Real* const buffer = buffer_;
    Lookahead ahead = lookahead(field);
    for (const Part& part : field.parts) {
      for (Index first = 0, count = 0; first < part.width; first += count) {
        count = part.width - first < 2 * piece ? part.width - first : piece;
        assign(buffer, 0, count, [&, column = part.first + first](auto at) CTMC_LAMBDA {
          ahead.advance();
          at.index += column;
          return kPlain<Number> ? term(at) : select(shown, term(at), constant<Pack<Real>>(invalid));
        });
        ctmc::write(part, block, buffer, first, count);
      }
    }
  }

  Real* const buffer_;
};

}  // namespace ctmc
