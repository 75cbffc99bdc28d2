// `vmm sleep`, `vmm wake` and `vmm set`

#include <algorithm>
#include <future>
#include <iostream>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "command/commands.hpp"
#include "command/options.hpp"
#include "command/survey.hpp"
#include "common/channel.hpp"
#include "common/text.hpp"

namespace vmm::run {
namespace {

/// All that have the name, or else the one with that process id or that id in the registry.
std::vector<Process> find_processes(const std::vector<std::string>& words) {
  if (words.size() != 1) throw UsageError{"give one name, or one process id"};
  const std::string& wanted = words.front();
  std::vector<Process> by_name;
  std::vector<Process> by_id;
  for (const Process& process : survey_processes()) {
    const std::optional<int> pid = visible_pid(process);
    if (process.status->name.view() == wanted) by_name.push_back(process);
    if (process.id == wanted || (pid && std::to_string(*pid) == wanted)) by_id.push_back(process);
  }
  if (by_name.empty() && by_id.empty()) {
    throw std::runtime_error{"no program \"" + wanted + "\" is using a GPU under `vmm run`"};
  }
  return by_name.empty() ? by_id : by_name;
}

void complain_of(const Process& process, const std::string& text) {
  const std::optional<int> pid = visible_pid(process);
  std::cerr << printable("vmm: " + std::string{process.status->name.view()} + " (" +
                         (pid ? std::to_string(*pid) : process.id) + "): " + text) +
                   '\n';
}

/// Returns whether the process has done it, and otherwise says why not.
bool tell(const Process& process, Request request) {
  request.waiting_since = now();
  bool has_reported = false;
  const auto report_wait = [&](const std::string& reason) {
    if (!std::exchange(has_reported, true)) complain_of(process, "still waiting, since " + reason);
  };
  const auto goes_on = [&] {
    if (request.command == Command::wake && now() > request.waiting_since + silent_wait &&
        std::ranges::any_of(process.status->devices, &DeviceStatus::is_waiting))
      report_wait("there is no room for it");
    return true;
  };
  while (true) {
    const std::optional<Reply> reply = ask(process, request, goes_on);
    const char* silence = process.is_stopped() ? "it is stopped" : "it has ended";
    const std::string error{reply ? reply->error.view() : silence};
    if (error.empty()) return true;
    if (!reply || !reply->is_temporary) {
      complain_of(process, error);
      return false;
    }
    report_wait(error);
  }
}

/// The processes are asked at the same time, since one may be waiting for another. Each gets the
/// requests in their order, until one fails.
int tell_all(const std::vector<Process>& processes, const std::vector<Request>& requests) {
  const auto tell_one = [&](const Process& process) {
    return std::ranges::all_of(requests, [&](const Request& each) { return tell(process, each); });
  };
  std::vector<std::future<bool>> results;
  results.reserve(processes.size());
  for (const Process& process : processes) {
    results.push_back(std::async(std::launch::async, tell_one, process));
  }
  int status = 0;
  for (std::future<bool>& result : results) {
    if (!result.get()) status = 1;
  }
  return status;
}

}  // namespace

int put_to_sleep(Arguments arguments) {
  bool is_deep = false;
  bool holds = false;
  const Options options{.flags = {{"--deep", &is_deep}, {"--hold", &holds}}};
  const std::vector<Process> processes = find_processes(options.take_from_anywhere(arguments));
  std::vector<Request> requests;
  if (holds) requests.push_back({.command = Command::hold});
  if (is_deep || !holds)
    requests.push_back({.command = is_deep ? Command::sleep_deeply : Command::sleep});
  return tell_all(processes, requests);
}

int wake_up(Arguments arguments) {
  return tell_all(find_processes(Options{}.take_from_anywhere(arguments)),
                  {{.command = Command::wake}});
}

int change_settings(Arguments arguments) {
  std::optional<int> priority;
  std::optional<std::size_t> limit;
  const Options options{.values = {{"--priority", store_in(priority, parse_integer)},
                                   {"--limit", store_in(limit, parse_limit)}}};
  const std::vector<std::string> words = options.take_from_anywhere(arguments);
  std::vector<Request> requests;
  if (priority) requests.push_back({.command = Command::set_priority, .priority = *priority});
  if (limit) requests.push_back({.command = Command::set_limit, .bytes = *limit});
  if (requests.empty()) throw UsageError{"set needs --priority or --limit"};
  return tell_all(find_processes(words), requests);
}

}  // namespace vmm::run
