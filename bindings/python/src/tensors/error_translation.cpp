#include "error_translation.hpp"

#include <algorithm>
#include <stdexcept>
#include <string_view>
#include <utility>

#include "loaded_library.hpp"

namespace vmm::torch {
namespace {

std::vector<std::string>& error_markers = *new std::vector<std::string>;
PyObject* error_callback = nullptr;

void set_translated_error(PyObject* type, const char* message) {
  const auto is_in_message = [text = std::string_view{message}](const std::string& marker) {
    return text.find(marker) != std::string_view::npos;
  };
  if (std::ranges::any_of(error_markers, is_in_message)) {
    PyErr_Clear();
    const auto error = python::Ref::adopt(PyObject_CallFunction(error_callback, "y", message));
    if (!error) return;
    if (error.get() != Py_None) return python::set_exception(error);
  }
  PyErr_SetString(type, message);
}

}  // namespace

void translate_errors(const void* library, std::vector<std::string> markers, PyObject* callback) {
  error_markers = std::move(markers);
  error_callback = Py_NewRef(callback);
  void* const wrapper = reinterpret_cast<void*>(set_translated_error);
  const auto choose = [&](std::string_view name, void* /*function*/) {
    return name == "PyErr_SetString" ? wrapper : nullptr;
  };
  if (!LoadedLibrary{library}.redirect(choose)) {
    throw std::runtime_error{"vmm does not know this build of PyTorch: it sets errors another way"};
  }
}

}  // namespace vmm::torch
