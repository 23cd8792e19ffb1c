#include "codec/codec.h"

#include "bindings/bindings.h"

namespace ctxmem::python {
namespace {

// Any contiguous buffer, as bytes. nb::ndarray would quietly copy one of another type or shape.
class Buffer {
 public:
  Buffer(nb::handle object, int flags) {
    if (PyObject_GetBuffer(object.ptr(), &view_, flags) != 0) throw nb::python_error();
  }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { PyBuffer_Release(&view_); }

  Bytes bytes() const { return {static_cast<std::byte*>(view_.buf), size_t(view_.len)}; }

 private:
  Py_buffer view_{};
};

using KernelName = std::optional<std::string>;

const codec::Kernel& kernel_named(const KernelName& name) {
  if (!name) return codec::kernels().back();
  for (const codec::Kernel& kernel : codec::kernels()) {
    if (kernel.name == *name) return kernel;
  }
  throw nb::value_error("this CPU has no such kernel");
}

template <auto function>
auto run(codec::Format format, nb::handle source, nb::handle out, const KernelName& name) {
  const codec::Kernel& kernel = kernel_named(name);
  const Buffer from(source, PyBUF_SIMPLE);
  const Buffer to(out, PyBUF_WRITABLE);
  const nb::gil_scoped_release released;
  return function(format, from.bytes(), to.bytes(), kernel);
}

}  // namespace

void bind_codec(nb::module_& module) {
  nb::enum_<codec::Format>(module, "FloatFormat")
      .value("BF16", codec::Format::kBf16)
      .value("FP16", codec::Format::kFp16);
  module.def("codec_kernels", [] {
    std::vector<std::string> names;
    for (const codec::Kernel& kernel : codec::kernels()) names.emplace_back(kernel.name);
    return names;
  });
  module.def("encode", run<codec::encode>, nb::arg(), nb::arg(), nb::arg(),
             nb::arg("kernel") = nb::none());
  module.def("decode", run<codec::decode>, nb::arg(), nb::arg(), nb::arg(),
             nb::arg("kernel") = nb::none());
}

}  // namespace ctxmem::python
