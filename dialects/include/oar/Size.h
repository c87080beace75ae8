// Symbolic sizes: integer polynomials over named dimensions, floor divisions, minima and maxima.
#ifndef OAR_SIZE_H
#define OAR_SIZE_H

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace oar {

struct Atom;

// A coefficient times factors, which are sorted by their text.
struct Term {
  int64_t coefficient;
  std::vector<std::shared_ptr<const Atom>> factors;
};

// Always in canonical form, so that equal polynomials have equal text. MLIR compares types by it.
class Size {
public:
  Size(int64_t constant = 0);
  static Size dimension(std::string name);
  // A divisor that is not a constant is taken to be positive.
  static Size floorDiv(const Size &dividend, const Size &divisor);
  static Size min(const Size &left, const Size &right);
  static Size max(const Size &left, const Size &right);

  Size operator+(const Size &other) const;
  Size operator-(const Size &other) const;
  Size operator*(const Size &other) const;
  bool operator==(const Size &other) const;
  bool operator!=(const Size &other) const { return !(*this == other); }

  // False after an overflow, a division by zero or growth beyond reason; arithmetic passes it on.
  bool isValid() const { return valid; }
  std::optional<int64_t> constant() const;
  // Highest degree first, so the constant term is last. Zero has no terms.
  const std::vector<Term> &terms() const { return sortedTerms; }
  std::string text() const;

private:
  static Size invalid();
  static Size fromTerms(std::vector<Term> terms);
  static Size call(const char *function, const Size &left, const Size &right);
  static Size floorDivByConstant(const Size &dividend, int64_t divisor);
  static Size extremum(bool isMax, const Size &left, const Size &right);

  std::vector<Term> sortedTerms;
  bool valid = true;
};

// A dimension, which has no operands, or "floordiv", "min" or "max" of two sizes.
struct Atom {
  std::string name;
  std::vector<Size> operands;
  std::string text;
};

} // namespace oar

#endif
