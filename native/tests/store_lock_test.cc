#include "index/store_lock.h"

#include <gtest/gtest.h>

#include <future>
#include <thread>

namespace ctxmem {
namespace {

TEST(StoreLock, AReaderEntersBesideAnotherReaderAndThePolicy) {
  StoreLock lock;
  const ReadLock reading(lock);
  std::async(std::launch::async, [&] {
    const PolicyLock policy(lock);
    std::async(std::launch::async, [&] { const ReadLock other(lock); }).get();
  }).get();
  EXPECT_FALSE(reading.writer_waits());
}

TEST(StoreLock, AWriterWaitsUntilTheReaderYields) {
  StoreLock lock;
  int value = 0;
  std::future<void> writer;
  ReadLock reading(lock);
  writer = std::async(std::launch::async, [&] {
    const WriteLock writing(lock);
    value = 1;
  });
  while (!reading.writer_waits()) std::this_thread::yield();
  EXPECT_EQ(value, 0);
  reading.yield();
  EXPECT_EQ(value, 1);
}

// Neither kind of thread could finish if the writer's yields did not let it in.
TEST(StoreLock, AWriterThatYieldsStarvesNobodyAndIsNeverSeenHalfWay) {
  constexpr int kVisits = 500;
  StoreLock lock;
  std::array<uint64_t, 2> pair{};
  std::atomic<int> visitors = 4;
  const auto visit = [&]<typename Lock>() {
    for (int i = 0; i < kVisits; ++i) {
      const Lock held(lock);
      EXPECT_EQ(pair[0], pair[1]);
    }
    --visitors;
  };
  std::vector<std::jthread> threads;
  WriteLock writing(lock);
  for (int i = 0; i < 2; ++i) {
    threads.emplace_back([&] { visit.operator()<ReadLock>(); });
    threads.emplace_back([&] { visit.operator()<PolicyLock>(); });
  }
  for (; visitors > 0; writing.yield()) {
    ++pair[0];
    ++pair[1];
  }
}

}  // namespace
}  // namespace ctxmem
