#include "codec/codec.h"

#include "bindings/bindings.h"
#include "codec/packed_block.h"
#include "flash/compression.h"

namespace ctxmem::python {
namespace {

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

template <auto function>
auto run_on_block(uint8_t codec, nb::handle source, nb::handle out) {
  const Buffer from(source, PyBUF_SIMPLE);
  const Buffer to(out, PyBUF_WRITABLE);
  const nb::gil_scoped_release released;
  return function(flash::Codec{codec}, from.bytes(), to.bytes());
}

}  // namespace

void bind_codec(nb::module_& module) {
  nb::enum_<flash::Codec>(module, "Codec", nb::is_arithmetic())
      .value("RAW", flash::Codec::kRaw)
      .value("BF16", flash::Codec::kBf16)
      .value("FP16", flash::Codec::kFp16)
      .value("LZ4", flash::Codec::kLz4)
      .value("ZSTD", flash::Codec::kZstd);
  module.attr("PACKED_HEADER_BYTES") = packed::kHeaderBytes;
  module.def("require_codecs", flash::require_codecs);
  module.def("compress", run_on_block<flash::compress>);
  module.def("decompress", run_on_block<flash::decompress>);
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
