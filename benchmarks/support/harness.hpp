#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdio>
#include <exception>
#include <fstream>
#include <functional>
#include <iomanip>
#include <map>
#include <numeric>
#include <optional>
#include <sstream>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace bench {

template <class Work>
double seconds_of(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>{std::chrono::steady_clock::now() - start}.count();
}

class Samples {
 public:
  Samples() = default;
  explicit Samples(double value) : values_{value} {}

  void add(double value) { values_.insert(std::ranges::upper_bound(values_, value), value); }
  template <class Work>
  void time(Work work) {
    add(seconds_of(work));
  }

  [[nodiscard]] std::size_t count() const { return values_.size(); }
  [[nodiscard]] double least() const { return values_.at(0); }
  [[nodiscard]] double most() const { return values_.at(count() - 1); }
  [[nodiscard]] double median() const {
    return (values_.at((count() - 1) / 2) + values_.at(count() / 2)) / 2;
  }
  [[nodiscard]] double mean() const {
    return std::accumulate(values_.begin(), values_.end(), 0.0) / static_cast<double>(count());
  }
  /// The least value that `percent` of them do not exceed.
  [[nodiscard]] double percentile(std::size_t percent) const {
    return values_.at((percent * count() + 99) / 100 - 1);
  }

 private:
  std::vector<double> values_;
};

/// Times, each with the plain copy that was measured beside it.
struct Timings {
  void add(double time, double copy_time) {
    seconds.add(time);
    copy_seconds.add(copy_time);
    ratios.add(time / copy_time);
  }

  const char* unit = "L";
  Samples seconds = {};
  Samples copy_seconds = {};
  Samples ratios = {};
};

/// What figures are divided by.
struct Unit {
  const char* name;
  double size;
};

inline constexpr Unit ms{"ms", 1e-3};
inline constexpr Unit us{"us", 1e-6};
inline constexpr Unit mib{"MiB", 1 << 20};

/// A benchmark program: `name [--json file] [--option value]... [section]...`. It prints each row
/// as it comes. A missed target is shown, and is not a failure.
class Harness {
 public:
  using Section = std::pair<std::string, std::function<void()>>;

  /// `options` holds the defaults.
  Harness(int argc, char** argv, std::map<std::string, std::string> options)
      : options_(std::move(options)) {
    options_.insert({{"--json", ""}, {"--repeats", "5"}});
    for (int i = 1; i < argc; ++i) {
      if (argv[i][0] != '-') {
        chosen_.emplace_back(argv[i]);
      } else if (options_.contains(argv[i]) && i + 1 < argc) {
        options_[argv[i]] = argv[i + 1];
        ++i;
      } else {
        throw std::invalid_argument(std::string(argv[i]) + " is no option, or lacks its value");
      }
    }
  }

  [[nodiscard]] const std::string& option(const std::string& name) const {
    return options_.at(name);
  }
  [[nodiscard]] int repeats() const { return std::max(std::stoi(option("--repeats")), 1); }

  [[nodiscard]] const std::vector<std::string>& chosen() const { return chosen_; }

  /// Runs the sections that were named, or else all, and then `summary`.
  void run(const std::string& hardware, const std::vector<Section>& sections,
           const std::function<void()>& summary = {}) {
    for (const std::string& name : chosen_) {
      if (std::ranges::none_of(sections,
                               [&](const Section& section) { return section.first == name; })) {
        throw std::invalid_argument("there is no section \"" + name + '"');
      }
    }
    std::printf("%s\nmedian (least to most, runs)\n", hardware.c_str());
    for (const auto& [name, body] : sections) {
      if (!chosen_.empty() && std::count(chosen_.begin(), chosen_.end(), name) == 0) continue;
      section_ = name;
      std::printf("\n%s\n", name.c_str());
      std::printf("  the section took %.1f s\n", seconds_of(body));
      save(hardware);
    }
    if (!summary) return;
    section_ = "summary";
    std::printf("\n");
    summary();
    save(hardware);
  }

  /// `at_most` is a target in `unit`s.
  void row(const std::string& name, const Samples& samples, Unit unit,
           std::optional<double> at_most = {}) {
    add_row(name, samples, unit, at_most, "");
  }

  void row(const std::string& name, const Timings& timings, std::optional<double> at_most = {}) {
    add_row(name, timings.ratios, {timings.unit, 1}, at_most,
            field("ms", timings.seconds.median() / ms.size) +
                field("copy_ms", timings.copy_seconds.median() / ms.size));
  }

  /// For what the library is compared with, so that compare.py does not judge it.
  void reference_row(const std::string& name, const Samples& samples, Unit unit) {
    add_row(name, samples, unit, {}, field("reference", "true"));
  }

 private:
  static std::string json_string(const std::string& text) {
    std::ostringstream json;
    json << std::quoted(text);
    return json.str();
  }

  /// A member of a JSON object, other than its first.
  static std::string field(const std::string& name, const std::string& json) {
    return ", " + json_string(name) + ": " + json;
  }
  static std::string field(const std::string& name, double value) {
    return field(name, std::to_string(value));
  }

  void add_row(const std::string& name, const Samples& samples, Unit unit,
               std::optional<double> at_most, const std::string& more_fields) {
    const double median = samples.median() / unit.size;
    std::printf("  %-52s %9.3f %-4s (%.3f to %.3f, %zu)", name.c_str(), median, unit.name,
                samples.least() / unit.size, samples.most() / unit.size, samples.count());
    if (at_most) std::printf("  target %g %s", *at_most, median <= *at_most ? "met" : "MISSED");
    std::printf("\n");
    std::fflush(stdout);

    rows_ += rows_.empty() ? "\n" : ",\n";
    rows_ += R"({"section": )" + json_string(section_) + field("name", json_string(name)) +
             field("unit", json_string(unit.name)) + field("median", median) +
             field("least", samples.least() / unit.size) +
             field("most", samples.most() / unit.size) +
             field("runs", std::to_string(samples.count())) +
             field("at_most", at_most ? std::to_string(*at_most) : "null") + more_fields + "}";
  }

  void save(const std::string& hardware) const {
    if (option("--json").empty()) return;
    std::ofstream file{option("--json")};
    file << R"({"hardware": )" << json_string(hardware) << field("rows", "[" + rows_ + "]")
         << "}\n";
    if (!file.flush()) throw std::runtime_error("cannot write " + option("--json"));
  }

  std::map<std::string, std::string> options_;
  std::vector<std::string> chosen_;
  std::string section_;
  std::string rows_;
};

/// The body of `main`, for a class that is made from the arguments and then run.
template <class Benchmark>
int run_main(int argc, char** argv) {
  try {
    Benchmark{argc, argv}.run();
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}

}  // namespace bench
