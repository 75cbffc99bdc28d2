// `vmm sleep` and `vmm wake`

#include <future>
#include <iostream>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "command/commands.hpp"
#include "command/survey.hpp"
#include "common/channel.hpp"

namespace vmm::run {
namespace {

/// All that have the name, or else the one with that process id.
std::vector<Process> find_processes(const std::string& wanted) {
  std::vector<Process> by_name;
  std::vector<Process> by_pid;
  for (const Process& process : survey_processes()) {
    if (process.status->name.view() == wanted) by_name.push_back(process);
    if (std::to_string(process.status->pid) == wanted) by_pid.push_back(process);
  }
  if (by_name.empty() && by_pid.empty()) {
    throw std::runtime_error{"no program \"" + wanted + "\" is using a GPU under `vmm run`"};
  }
  return by_name.empty() ? by_pid : by_name;
}

void report(const Process& process, std::string_view text) {
  std::cerr << "vmm: " + std::string{process.status->name.view()} + " (" +
                   std::to_string(process.status->pid) + "): " + std::string{text} + '\n';
}

/// Returns whether the process has done it, and otherwise says why not.
bool tell(const Process& process, Command command) {
  const Request request{.command = command, .waiting_since = now()};
  for (bool has_reported = false;; has_reported = true) {
    const std::optional<Reply> reply = ask(process, request, [] { return true; });
    const char* silence = process.is_stopped() ? "it is stopped" : "it has ended";
    const std::string error{reply ? reply->error.view() : silence};
    if (error.empty()) return true;
    if (!reply || !reply->is_temporary) {
      report(process, error);
      return false;
    }
    if (!has_reported) report(process, "still waiting, since " + error);
  }
}

/// They are asked at the same time, since one may be waiting for another.
int tell_all(const std::string& name, Command command) {
  std::vector<std::future<bool>> results;
  for (const Process& process : find_processes(name)) {
    results.push_back(std::async(std::launch::async, tell, process, command));
  }
  int status = 0;
  for (std::future<bool>& result : results) {
    if (!result.get()) status = 1;
  }
  return status;
}

/// `flag` may be null. After `--`, a name can look like one.
std::string name_among(Arguments arguments, const char* flag, bool& has_flag) {
  std::vector<std::string> names;
  bool takes_flags = true;
  for (const std::string word : arguments) {
    if (takes_flags && word == "--") {
      takes_flags = false;
    } else if (takes_flags && word.starts_with('-')) {
      if (flag == nullptr || word != flag) throw UsageError{word + ": there is no such option"};
      has_flag = true;
    } else {
      names.push_back(word);
    }
  }
  if (names.size() != 1) throw UsageError{"give one name, or one process id"};
  return names[0];
}

}  // namespace

int put_to_sleep(Arguments arguments) {
  bool is_deep = false;
  const std::string name = name_among(arguments, "--deep", is_deep);
  return tell_all(name, is_deep ? Command::sleep_deeply : Command::sleep);
}

int wake_up(Arguments arguments) {
  bool unused = false;
  return tell_all(name_among(arguments, nullptr, unused), Command::wake);
}

}  // namespace vmm::run
