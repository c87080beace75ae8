#ifndef OAR_PYTHON_SPARE_BLOCKS_H
#define OAR_PYTHON_SPARE_BLOCKS_H

#include <deque>
#include <memory>

namespace oarlock {

struct Block {
  std::shared_ptr<void> data;
  size_t capacity = 0;
};

// The memory of outputs that Python has let go of, kept for later calls. Needs the GIL.
class SpareBlocks {
public:
  // The block has no data if none is of about this size.
  Block take(size_t bytes) {
    for (auto block = blocks_.begin(); block != blocks_.end(); ++block)
      if (bytes <= block->capacity && block->capacity <= bytes + bytes / 4) {
        Block taken = std::move(*block);
        blocks_.erase(block);
        held_ -= taken.capacity;
        return taken;
      }
    return {};
  }

  void keep(Block block) {
    held_ += block.capacity;
    blocks_.push_back(std::move(block));
    keep_at_most(budget_);
  }

  void keep_at_most(size_t bytes) {
    budget_ = bytes;
    for (; held_ > budget_ || blocks_.size() > kMostBlocks; blocks_.pop_front())
      held_ -= blocks_.front().capacity;
  }

private:
  static constexpr size_t kMostBlocks = 1024;

  // The oldest first.
  std::deque<Block> blocks_;
  size_t held_ = 0;
  size_t budget_ = 0;
};

// An output's block. It goes back to its lender, unless the output has outlived that.
struct Loan {
  Loan(Block lent, std::weak_ptr<SpareBlocks> from)
      : block(std::move(lent)), lender(std::move(from)) {}
  Loan(Loan &&) = default;
  ~Loan() {
    if (auto spares = lender.lock(); spares && block.data)
      spares->keep(std::move(block));
  }

  Block block;
  std::weak_ptr<SpareBlocks> lender;
};

} // namespace oarlock

#endif
