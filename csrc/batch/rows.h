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
      const auto lowest =
          constant<Pack<Real>>(job.precise ? Limits<double>::lowest() : Limits<float>::lowest());
      const auto none = -infinity<Pack<Real>>();
      largest_mask = larger(largest_mask, largest<Real>(begin, end, [&](auto at) CTMC_LAMBDA {
                              const auto gap = at(logs) - packed(top);
                              return select((gap < -resolution) & (at(logs) > none),
                                            larger(gap, lowest), none);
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
    write_tangent(job.tangent[name], term);
  }

  template <class Term>
  CTMC_INLINE void write_tangent(const Field& field, Term term) {
    if (!field) return;
    const double bound = job.precise ? 0x1p1016 : 0x1p120;
    Bits<Pack<Real>> spoilt{};  // ±0 until a NaN's bits join them, sooner than a sum would
    const auto saturated = [&](auto at) CTMC_LAMBDA {
      const Pack<Real> tangent = at.only(rounded(unless_infinite(term(at))));
      spoilt |= reinterpret<Bits<Pack<Real>>>(tangent * 0);
      return kSingle<Real> ? tangent : clamp(tangent, bound);
    };
    write(field, saturated, 0);
    if constexpr (kPlain<Number>) {
      good &= is_zero(sum<Real>(0, kPackSize<Real>,
                                [&](auto /*at*/) { return reinterpret<Pack<Real>>(spoilt); }));
    }
  }

  // Writes probabilities and their logarithms.
  void write_probs(const Number* probs) {
    write(kProbs, [=](auto at) CTMC_LAMBDA { return rounded(at(probs)); });
    write(kLogProbs,
          [=, precise = job.precise, of_zero = packed(largest_mask)](auto at) CTMC_LAMBDA {
            const auto log = logarithm(at(probs), precise);
            return kPlain<Number> ? log : select(vanishes(at(probs)), of_zero, log);
          });
  }

  // The status is `OK`, but for `status` where it `applies`, and for the invalid rows.
  void write_status(Status status, Mask<Real> applies) {
    write_one(kStatus, where(applies, constant<Real>(static_cast<int>(status))),
              static_cast<int>(Status::kInvalidInput));
  }

  // Whether the masks, which were taken for 0, could have moved a chain that is that slow.
  Mask<Real> masks_matter(Number time) const {
    constexpr double margin = 64;
    if constexpr (kPlain<Number>) return everywhere<Real>(false);
    return logarithm(time, false) + largest_mask > constant<Real>(-margin);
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
      return where(!vanishes(at(probs)), at(d_probs) * reciprocal(at(probs)) - shift);
    });
  }

  // Reads ∂L/∂probs, through the logarithms too.
  void vjp_distribution(const Number* probs, Number* d_probs, Index width) {
    read(job.tangent[kProbs], d_probs, width);
    add_by_logs(probs, d_probs, width);
  }

  void add_by_logs(const Number* probs, Number* d_probs, Index width) {
    if (!job.tangent[kLogProbs]) return;
    const Real* by_log = read(job.tangent[kLogProbs], width);
    assign(d_probs, 0, width, [=](auto at) CTMC_LAMBDA {
      const auto p = at(probs);
      return at(d_probs) + where(!vanishes(p), as<Number>(at(by_log)) * reciprocal(p));
    });
  }

  // The same three for a state of occupancies, each of which is counted in its own unit.
  void write_state(const Number* state) {
    write(kState, [=](auto at) { return where(!is_zero(at(state)), constant<Pack<Real>>(1)); }, 0);
  }

  void jvp_state(const Number* state, const Number* d_state, Number d_total) {
    write_tangent(kState, [=, shift = packed(d_total)](auto at) CTMC_LAMBDA {
      return at(d_state) * reciprocal(unit_of(at(state))) - where(!is_zero(at(state)), shift);
    });
  }

  // It adds to `d_state`.
  void vjp_state(const Number* state, Number* d_state, Index width) {
    if (!job.tangent[kState]) return;
    assign(d_state, 0, width, [=, given = read(job.tangent[kState], width)](auto at) CTMC_LAMBDA {
      return at(d_state) + as<Number>(at(given)) * reciprocal(unit_of(at(state)));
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
