#pragma once

// Python's values as C++'s, and back.

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>

#include "python.hpp"

namespace vmm::python {

template <class T>
concept Optional = std::same_as<T, std::optional<typename T::value_type>>;

/// A `std::pair`, `std::tuple` or `std::array`.
template <class T>
concept TupleLike = requires { std::tuple_size<T>::value; };

[[noreturn]] inline void refuse_argument(const std::string& message) {
  PyErr_SetString(attribute_of("vmm._errors", "InvalidArgument").get(), message.c_str());
  throw PythonError{};
}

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
  refuse_argument("a number is not between " + std::to_string(std::numeric_limits<T>::min()) +
                  " and " + std::to_string(std::numeric_limits<T>::max()));
}

/// A `str` as UTF-8, or `bytes` as they are. The view lasts as long as the object.
inline std::string_view text_from_python(PyObject* object) {
  Py_ssize_t size = 0;
  const char* text = nullptr;
  if (PyBytes_Check(object) != 0) {
    text = PyBytes_AsString(object);
    size = PyBytes_Size(object);
  } else {
    text = PyUnicode_AsUTF8AndSize(object, &size);
  }
  if (text == nullptr) throw PythonError{};
  return {text, static_cast<std::size_t>(size)};
}

template <class T>
T from_python(PyObject* object);

template <TupleLike T, std::size_t... Indices>
T tuple_from_python(PyObject* object, std::index_sequence<Indices...> /*indices*/) {
  const Ref items = checked(PySequence_Tuple(object));
  if (std::cmp_not_equal(PyTuple_Size(items.get()), sizeof...(Indices))) {
    refuse_argument("expected " + std::to_string(sizeof...(Indices)) + " items, and not " +
                    std::to_string(PyTuple_Size(items.get())));
  }
  return T{from_python<std::tuple_element_t<Indices, T>>(PyTuple_GetItem(items.get(), Indices))...};
}

/// A `PyObject*` is borrowed, and an address comes as an `int`. `None` is a null address, a null
/// `Ref` or an empty optional. A vector or a tuple comes as any iterable. A class can convert
/// itself, with a static function `from_python`.
template <class T>
T from_python(PyObject* object) {
  if constexpr (std::is_same_v<T, PyObject*>) {
    return object;
  } else if constexpr (std::is_same_v<T, Ref>) {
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
    std::string text{text_from_python(object)};
    if (text.find('\0') != std::string::npos) refuse_argument("a string holds a null character");
    return text;
  } else if constexpr (requires { T::from_python(object); }) {
    return T::from_python(object);
  } else if constexpr (Optional<T>) {
    return object == Py_None ? T{} : T{from_python<typename T::value_type>(object)};
  } else if constexpr (TupleLike<T>) {
    return tuple_from_python<T>(object, std::make_index_sequence<std::tuple_size_v<T>>{});
  } else {
    T items;
    for_each_item(object, [&](PyObject* item) {
      items.push_back(from_python<typename T::value_type>(item));
    });
    return items;
  }
}

template <class T>
T item_of(const Ref& dictionary, const char* key) {
  return from_python<T>(checked(PyMapping_GetItemString(dictionary.get(), key)).get());
}

template <class T>
void read_item(const Ref& dictionary, const char* key, T& place) {
  place = item_of<T>(dictionary, key);
}

/// The reverse of `from_python`. Text becomes a `str`, and any other range a list.
template <class T>
Ref to_python(const T& value) {
  if constexpr (std::is_same_v<T, PyObject*>) {
    return Ref::share(value);
  } else if constexpr (std::is_same_v<T, Ref>) {
    return value ? value : Ref::share(Py_None);
  } else if constexpr (std::is_same_v<T, bool>) {
    return checked(PyBool_FromLong(value));
  } else if constexpr (std::is_floating_point_v<T>) {
    return checked(PyFloat_FromDouble(value));
  } else if constexpr (std::is_signed_v<T> || std::is_enum_v<T>) {
    return checked(PyLong_FromLongLong(static_cast<long long>(value)));
  } else if constexpr (std::is_unsigned_v<T>) {
    return checked(PyLong_FromUnsignedLongLong(value));
  } else if constexpr (std::is_convertible_v<T, std::string_view>) {
    const std::string_view text = value;
    const auto size = static_cast<Py_ssize_t>(text.size());
    // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): it takes the size.
    return checked(PyUnicode_DecodeUTF8(text.data(), size, "replace"));
  } else if constexpr (std::is_pointer_v<T>) {
    return to_python(reinterpret_cast<std::uintptr_t>(value));
  } else if constexpr (Optional<T>) {
    return value ? to_python(*value) : Ref::share(Py_None);
  } else if constexpr (TupleLike<T>) {
    const auto pack = [](const auto&... items) {
      return checked(PyTuple_Pack(sizeof...(items), to_python(items).get()...));
    };
    return std::apply(pack, value);
  } else {
    Ref list = checked(PyList_New(0));
    for (const auto& item : value) {
      if (PyList_Append(list.get(), to_python(item).get()) != 0) throw PythonError{};
    }
    return list;
  }
}

/// A member of a struct, under the name that it has in Python.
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

}  // namespace vmm::python
