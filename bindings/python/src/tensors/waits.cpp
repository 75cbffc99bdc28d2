#include "waits.hpp"

#include <array>
#include <cstddef>
#include <stdexcept>
#include <utility>

#include "methods.hpp"

namespace vmm::torch {
namespace {

struct AnsweredMethod {
  PyCFunction original;
  PyObject* answer;
};

/// A compiled method is not told which it is, so each needs a wrapper of its own.
constexpr std::size_t most_answered = 16;
std::array<AnsweredMethod, most_answered> answered{};
std::size_t answered_count = 0;

template <std::size_t index>
PyObject* answer_or_call(PyObject* self, PyObject* arguments) {
  PyObject* const answer = PyObject_CallNoArgs(answered[index].answer);
  if (answer != Py_NotImplemented) return answer;
  Py_DecRef(answer);
  return answered[index].original(self, arguments);
}

constexpr auto answering_wrappers = []<std::size_t... indices>(std::index_sequence<indices...>) {
  return std::array<PyCFunction, most_answered>{answer_or_call<indices>...};
}(std::make_index_sequence<most_answered>{});

}  // namespace

void answer_in_place_of(PyObject* type, const std::string& name, PyObject* answer) {
  PyMethodDef& method = method_in(methods_of(type), name);
  if ((method.ml_flags & METH_KEYWORDS) != 0) throw std::runtime_error{name + " takes keywords"};
  answered.at(answered_count) = {method.ml_meth, Py_NewRef(answer)};
  method.ml_meth = answering_wrappers.at(answered_count++);
}

}  // namespace vmm::torch
