#pragma once

// Python's values as C's, and back.

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "errors.hpp"
#include "python.hpp"

namespace vmm::python {

template <class T>
T from_python(PyObject* object);

/// Calls `use` with each item of an iterable.
template <class Use>
void for_each_item(PyObject* iterable, Use use) {
  const Ref iterator = checked(PyObject_GetIter(iterable));
  while (const Ref item = Ref::adopt(PyIter_Next(iterator.get()))) use(item.get());
  if (PyErr_Occurred() != nullptr) throw PythonError{};
}

template <std::integral T>
T integer_from_python(PyObject* object) {
  const Ref number = checked(PyNumber_Index(object));
  const auto value = [&] {
    if constexpr (std::is_signed_v<T>) {
      return PyLong_AsLongLong(number.get());
    } else {
      return PyLong_AsUnsignedLongLong(number.get());
    }
  }();
  if (PyErr_Occurred() == nullptr && std::in_range<T>(value)) return static_cast<T>(value);
  PyErr_Clear();
  refuse(VMM_INVALID_ARGUMENT, "a number is not between " +
                                   std::to_string(std::numeric_limits<T>::min()) + " and " +
                                   std::to_string(std::numeric_limits<T>::max()));
}

template <class T>
inline constexpr bool is_optional = false;
template <class T>
inline constexpr bool is_optional<std::optional<T>> = true;

/// A string comes as `bytes`, and an address as an `int`. `None` is a null address or `Ref`.
template <class T>
T from_python(PyObject* object) {
  if constexpr (std::is_same_v<T, Ref>) {
    return object == Py_None ? Ref{} : Ref::share(object);
  } else if constexpr (std::is_same_v<T, bool>) {
    const int truth = PyObject_IsTrue(object);
    if (truth < 0) throw PythonError{};
    return truth != 0;
  } else if constexpr (std::is_same_v<T, double>) {
    const double number = PyFloat_AsDouble(object);
    if (PyErr_Occurred() != nullptr) throw PythonError{};
    return number;
  } else if constexpr (std::is_integral_v<T>) {
    return integer_from_python<T>(object);
  } else if constexpr (std::is_enum_v<T>) {
    return static_cast<T>(integer_from_python<unsigned>(object));
  } else if constexpr (std::is_pointer_v<T>) {
    if (object == Py_None) return nullptr;
    return reinterpret_cast<T>(integer_from_python<std::uintptr_t>(object));
  } else if constexpr (std::is_same_v<T, std::string>) {
    char* text = nullptr;
    if (PyBytes_AsStringAndSize(object, &text, nullptr) != 0) throw PythonError{};
    return text;
  } else if constexpr (is_optional<T>) {
    return object == Py_None ? T{} : T{from_python<typename T::value_type>(object)};
  } else {
    T items;
    for_each_item(object, [&](PyObject* item) {
      items.push_back(from_python<typename T::value_type>(item));
    });
    return items;
  }
}

/// From an iterable of pairs. `name` is for the error.
inline std::vector<vmm_range> ranges_of(const Ref& pairs, const char* name) {
  std::vector<vmm_range> ranges;
  for_each_item(pairs ? pairs.get() : Py_None, [&](PyObject* item) {
    const auto pair = from_python<std::vector<std::size_t>>(item);
    if (pair.size() != 2) {
      refuse(VMM_INVALID_ARGUMENT, name + std::string(" must give (address, size) pairs"));
    }
    ranges.push_back({reinterpret_cast<const void*>(pair[0]), pair[1]});
  });
  return ranges;
}

template <class T>
T item_of(const Ref& dictionary, const char* key) {
  return from_python<T>(checked(PyMapping_GetItemString(dictionary.get(), key)).get());
}

template <class T>
void read_item(const Ref& dictionary, const char* key, T& place) {
  place = item_of<T>(dictionary, key);
}

template <class T>
Ref to_python(const T& value) {
  if constexpr (std::is_same_v<T, Ref>) {
    return value ? value : Ref::share(Py_None);
  } else if constexpr (std::is_same_v<T, bool>) {
    return checked(PyBool_FromLong(value));
  } else if constexpr (std::is_floating_point_v<T>) {
    return checked(PyFloat_FromDouble(value));
  } else if constexpr (std::is_signed_v<T>) {
    return checked(PyLong_FromLongLong(value));
  } else if constexpr (std::is_unsigned_v<T>) {
    return checked(PyLong_FromUnsignedLongLong(value));
  } else if constexpr (std::is_same_v<T, const char*>) {
    const auto size = static_cast<Py_ssize_t>(std::strlen(value));
    return checked(PyUnicode_DecodeUTF8(value, size, "replace"));
  } else {
    return to_python(reinterpret_cast<std::uintptr_t>(value));
  }
}

/// A member of a C struct, under the name that it has in Python.
struct Field {
  template <class T>
  Field(const char* key, const T& member) : name(key), value(to_python(member)) {}

  const char* name;
  Ref value;
};

inline Ref dictionary_of(std::initializer_list<Field> fields) {
  Ref dictionary = checked(PyDict_New());
  for (const auto& [name, value] : fields) {
    if (PyDict_SetItemString(dictionary.get(), name, value.get()) != 0) throw PythonError{};
  }
  return dictionary;
}

/// From a null-terminated array.
inline Ref list_of(const char* const* names) {
  Ref list = checked(PyList_New(0));
  for (; *names != nullptr; ++names) {
    if (PyList_Append(list.get(), to_python(*names).get()) != 0) throw PythonError{};
  }
  return list;
}

/// A C struct that is zero apart from `struct_size`.
template <class Struct>
Struct sized() {
  Struct value{};
  value.struct_size = sizeof value;
  return value;
}

}  // namespace vmm::python
