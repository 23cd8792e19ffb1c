#pragma once

#include <cstddef>
#include <map>
#include <set>

#include "types/priority.h"

namespace ctxmem {

// The chains that have blocks in one tier, by grade and oldest first.
//
// Each grade has a tree of its own, since every choice of a victim looks at each grade's oldest
// chain, and since a chain that is ranked again nearly always becomes its grade's newest.
class Ranking {
 public:
  using Grade = std::set<Priority>;
  struct Place {
    Grade* grade = nullptr;
    Grade::iterator priority;
  };

  Place insert(const Priority& priority) {
    Grade& grade = grades_[priority.grade];
    ++size_;
    return {&grade, grade.insert(grade.end(), priority)};
  }
  void erase(const Place& place) {
    place.grade->erase(place.priority);
    --size_;
  }

  bool empty() const { return size_ == 0; }
  // A grade stays here when its last chain has gone.
  const std::map<uint32_t, Grade>& grades() const { return grades_; }
  const Priority* oldest(uint32_t grade) const {
    const auto found = grades_.find(grade);
    return found == grades_.end() || found->second.empty() ? nullptr : &*found->second.begin();
  }

 private:
  std::map<uint32_t, Grade> grades_;
  size_t size_ = 0;
};

}  // namespace ctxmem
