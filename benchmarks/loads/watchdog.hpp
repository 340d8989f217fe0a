#pragma once

#include <cstdio>
#include <cstdlib>
#include <future>
#include <thread>

#include "load.hpp"

namespace cupool::loads {

/// Ends the process unless it is destroyed in time: nothing else can stop a call that does not return.
class watchdog {
 public:
  watchdog(std::string subject, seconds patience)
      : thread_{[subject = std::move(subject), patience, ended = ended_.get_future()] {
          if (ended.wait_for(patience) == std::future_status::ready) return;
          std::fprintf(stderr, "%s has not ended after %.0f s\n", subject.c_str(), patience.count());
          std::_Exit(EXIT_FAILURE);
        }} {}
  watchdog(const watchdog&) = delete;
  watchdog& operator=(const watchdog&) = delete;
  ~watchdog() {
    ended_.set_value();
    thread_.join();
  }

 private:
  std::promise<void> ended_;
  std::thread thread_;
};

}  // namespace cupool::loads
