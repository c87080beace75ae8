#include "oar/Size.h"

#include <algorithm>
#include <numeric>

namespace oar {
namespace {

using Factors = std::vector<std::shared_ptr<const Atom>>;

// Multiplying sums out is exponential, so hostile text must meet a limit.
constexpr size_t kMaxTerms = 1024;

bool atomBefore(const std::shared_ptr<const Atom> &a, const std::shared_ptr<const Atom> &b) {
  return a->text < b->text;
}

// Graded lexicographic order, which makes long division terminate.
bool monomialBefore(const Factors &a, const Factors &b) {
  if (a.size() != b.size())
    return a.size() > b.size();
  return std::lexicographical_compare(a.begin(), a.end(), b.begin(), b.end(), atomBefore);
}

bool sameMonomial(const Factors &a, const Factors &b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(),
                    [](auto &x, auto &y) { return x == y || x->text == y->text; });
}

int64_t floorQuotient(int64_t dividend, int64_t positive) {
  return dividend / positive - (dividend % positive < 0);
}

std::optional<Term> exactQuotient(const Term &dividend, const Term &divisor) {
  const Factors &a = dividend.factors, &b = divisor.factors;
  if (dividend.coefficient % divisor.coefficient != 0 ||
      !std::includes(a.begin(), a.end(), b.begin(), b.end(), atomBefore))
    return std::nullopt;
  Term quotient{dividend.coefficient / divisor.coefficient, {}};
  std::set_difference(a.begin(), a.end(), b.begin(), b.end(), std::back_inserter(quotient.factors),
                      atomBefore);
  return quotient;
}

} // namespace

Size::Size(int64_t constant) {
  // The most negative value has no negation, which subtraction and printing need.
  valid = constant != INT64_MIN;
  if (valid && constant != 0)
    sortedTerms.push_back({constant, {}});
}

Size Size::invalid() { return Size(INT64_MIN); }

Size Size::fromTerms(std::vector<Term> terms) {
  std::stable_sort(terms.begin(), terms.end(), [](const Term &a, const Term &b) {
    return monomialBefore(a.factors, b.factors);
  });
  Size size;
  std::vector<Term> &merged = size.sortedTerms;
  for (Term &term : terms) {
    if (merged.empty() || !sameMonomial(merged.back().factors, term.factors))
      merged.push_back(std::move(term));
    else if (int64_t &sum = merged.back().coefficient;
             __builtin_add_overflow(sum, term.coefficient, &sum))
      return invalid();
    if (merged.back().coefficient == INT64_MIN)
      return invalid();
    if (merged.back().coefficient == 0)
      merged.pop_back();
  }
  return merged.size() > kMaxTerms ? invalid() : size;
}

Size Size::dimension(std::string name) {
  return fromTerms({{1, {std::make_shared<Atom>(Atom{name, {}, name})}}});
}

Size Size::call(const char *function, const Size &left, const Size &right) {
  if (!left.valid || !right.valid)
    return invalid();
  std::string text = std::string(function) + "(" + left.text() + ", " + right.text() + ")";
  return fromTerms({{1, {std::make_shared<Atom>(Atom{function, {left, right}, text})}}});
}

Size Size::operator+(const Size &other) const {
  if (!valid || !other.valid)
    return invalid();
  std::vector<Term> terms = sortedTerms;
  terms.insert(terms.end(), other.sortedTerms.begin(), other.sortedTerms.end());
  return fromTerms(std::move(terms));
}

Size Size::operator-(const Size &other) const { return *this + other * Size(-1); }

Size Size::operator*(const Size &other) const {
  if (!valid || !other.valid)
    return invalid();
  std::vector<Term> terms;
  for (const Term &a : sortedTerms)
    for (const Term &b : other.sortedTerms) {
      Term &product = terms.emplace_back();
      if (__builtin_mul_overflow(a.coefficient, b.coefficient, &product.coefficient))
        return invalid();
      std::merge(a.factors.begin(), a.factors.end(), b.factors.begin(), b.factors.end(),
                 std::back_inserter(product.factors), atomBefore);
    }
  return fromTerms(std::move(terms));
}

bool Size::operator==(const Size &other) const {
  return valid == other.valid &&
         std::equal(sortedTerms.begin(), sortedTerms.end(), other.sortedTerms.begin(),
                    other.sortedTerms.end(), [](const Term &a, const Term &b) {
                      return a.coefficient == b.coefficient && sameMonomial(a.factors, b.factors);
                    });
}

std::optional<int64_t> Size::constant() const {
  if (valid && sortedTerms.empty())
    return 0;
  if (sortedTerms.size() == 1 && sortedTerms[0].factors.empty())
    return sortedTerms[0].coefficient;
  return std::nullopt;
}

Size Size::floorDivByConstant(const Size &dividend, int64_t divisor) {
  std::vector<Term> whole, rest;
  int64_t remainder = 0, common = divisor;
  for (const Term &term : dividend.sortedTerms) {
    if (term.factors.empty()) {
      whole.push_back({floorQuotient(term.coefficient, divisor), {}});
      remainder = term.coefficient % divisor;
      remainder += remainder < 0 ? divisor : 0;
    } else if (term.coefficient % divisor == 0) {
      whole.push_back({term.coefficient / divisor, term.factors});
    } else {
      rest.push_back(term);
      common = std::gcd(common, term.coefficient);
    }
  }
  if (rest.empty())
    return fromTerms(whole);
  for (Term &term : rest)
    term.coefficient /= common;
  remainder /= common;
  divisor /= common;

  // floordiv(floordiv(x, p) + c, q) is floordiv(x + c*p, p*q).
  if (rest.size() == 1 && rest[0].coefficient == 1 && rest[0].factors.size() == 1) {
    const Atom &inner = *rest[0].factors[0];
    if (inner.name == "floordiv" && !inner.operands.empty() && inner.operands[1].constant())
      return fromTerms(whole) + floorDiv(inner.operands[0] + inner.operands[1] * remainder,
                                         inner.operands[1] * divisor);
  }
  return fromTerms(whole) + call("floordiv", fromTerms(rest) + remainder, divisor);
}

Size Size::floorDiv(const Size &dividend, const Size &divisor) {
  if (!dividend.valid || !divisor.valid || divisor == 0)
    return invalid();
  if (std::optional<int64_t> value = divisor.constant())
    return *value > 0 ? floorDivByConstant(dividend, *value)
                      : floorDiv(dividend * -1, divisor * -1);

  Size quotient, remainder = dividend;
  for (size_t i = 0; i < remainder.sortedTerms.size() && quotient.valid;) {
    std::optional<Term> step = exactQuotient(remainder.sortedTerms[i], divisor.sortedTerms[0]);
    if (!step) {
      ++i;
      continue;
    }
    quotient = quotient + fromTerms({*step});
    remainder = remainder - fromTerms({*step}) * divisor;
  }
  if (remainder == 0)
    return quotient;

  // Cancel what every term on both sides shares.
  Term common = divisor.sortedTerms[0];
  const Size *sides[] = {&remainder, &divisor};
  for (const Size *side : sides)
    for (const Term &term : side->sortedTerms) {
      Term shared{std::gcd(common.coefficient, term.coefficient), {}};
      std::set_intersection(common.factors.begin(), common.factors.end(), term.factors.begin(),
                            term.factors.end(), std::back_inserter(shared.factors), atomBefore);
      common = shared;
    }
  if (!remainder.valid || (common.coefficient == 1 && common.factors.empty()))
    return quotient + call("floordiv", remainder, divisor);
  auto cancel = [&](const Size &size) {
    std::vector<Term> terms;
    for (const Term &term : size.sortedTerms)
      terms.push_back(*exactQuotient(term, common));
    return fromTerms(terms);
  };
  return quotient + floorDiv(cancel(remainder), cancel(divisor));
}

Size Size::extremum(bool isMax, const Size &left, const Size &right) {
  if (std::optional<int64_t> difference = (left - right).constant())
    return (*difference > 0) == isMax ? left : right;
  bool ordered = left.text() < right.text();
  return call(isMax ? "max" : "min", ordered ? left : right, ordered ? right : left);
}

Size Size::min(const Size &left, const Size &right) { return extremum(false, left, right); }
Size Size::max(const Size &left, const Size &right) { return extremum(true, left, right); }

std::string Size::text() const {
  if (sortedTerms.empty())
    return valid ? "0" : "invalid";
  std::string text;
  for (const Term &term : sortedTerms) {
    if (term.coefficient < 0)
      text += text.empty() ? "-" : " - ";
    else if (!text.empty())
      text += " + ";
    const char *separator = "";
    if (std::abs(term.coefficient) != 1 || term.factors.empty()) {
      text += std::to_string(std::abs(term.coefficient));
      separator = "*";
    }
    for (const auto &factor : term.factors) {
      text += separator + factor->text;
      separator = "*";
    }
  }
  return text;
}

} // namespace oar
