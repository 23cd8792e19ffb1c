// Trusts its arguments: ctxmem/tiers is its only caller.
#include <malloc.h>
#include <nanobind/stl/function.h>

#include <system_error>

#include "bindings/manifests.h"
#include "flash/reader.h"
#include "flash/writer.h"

namespace ctxmem::python {
namespace {

using flash::Reader;
using flash::SegmentFiles;
using flash::SegmentKey;
using flash::Writer;

// Takes a file's name, an offset and a length, and returns a buffer.
using ReadCall = std::function<nb::object(const std::string&, uint64_t, size_t)>;
using SinkArray = nb::ndarray<nb::numpy, const uint8_t, nb::ndim<1>>;

// A tier that Python reads: an object store, or a disk that a test makes fail.
class PythonSource final : public flash::Source {
 public:
  PythonSource(ReadCall read, size_t max_readers) : Source(max_readers), read_(std::move(read)) {}

  std::unique_ptr<flash::File> open(const std::string& name) override {
    return std::make_unique<File>(read_, name);
  }

 private:
  class File final : public flash::File {
   public:
    File(ReadCall read, std::string name) : read_(std::move(read)), name_(std::move(name)) {}

    size_t read(Bytes into, uint64_t offset) override {
      const nb::gil_scoped_acquire acquired;
      const Buffer data(read_(name_, offset, into.size()), PyBUF_SIMPLE);
      const Bytes bytes = data.bytes().first(std::min(data.bytes().size(), into.size()));
      const nb::gil_scoped_release released;
      std::ranges::copy(bytes, into.begin());
      return bytes.size();
    }

   private:
    ReadCall read_;
    std::string name_;
  };

  ReadCall read_;
};

// Python owns this handle and not the source, so that copying a pointer to it takes no GIL.
struct SourceHandle {
  std::shared_ptr<flash::Source> source;
};

// Returns the Python exception for what a file or a sink has thrown, or None.
nb::object exception_of(const std::exception_ptr& error) {
  try {
    if (error) std::rethrow_exception(error);
  } catch (const nb::python_error& raised) {
    return nb::borrow(raised.value());
  } catch (const std::system_error& failure) {
    return nb::handle(PyExc_OSError)(failure.code().value(), failure.code().message());
  } catch (const std::bad_alloc&) {
    return nb::handle(PyExc_OSError)(ENOMEM, std::generic_category().message(ENOMEM));
  }
  return nb::none();
}

// Calls work(), and raises OSError if the system fails.
template <typename Work>
void as_os_error(Work work) {
  try {
    work();
  } catch (const std::system_error&) {
    const nb::object error = exception_of(std::current_exception());
    PyErr_SetObject(error.type().ptr(), error.ptr());
    throw nb::python_error();
  }
}

flash::Secret secret_of(const nb::bytes& bytes) {
  flash::Secret secret{};
  check(bytes.size() == secret.size());
  std::memcpy(secret.data(), bytes.data(), secret.size());
  return secret;
}

void bind_format(nb::module_& module) {
  module.attr("TAG_BYTES") = flash::kTagBytes;
  module.attr("MAX_EXTENT_BLOCKS") = Writer::kMaxExtentBlocks;
  module.def("aes_library", [] {
    return flash::Cipher::fastest() == flash::Cipher::Library::kOpenSsl ? "OpenSSL" : "ipsec-mb";
  });
  module.def("encode_manifest", [](const std::vector<OriginTuple>& origins, const RowBytes& rows) {
    return bytes_of(with_manifest(origins, rows, [](ManifestView view) {
      return flash::encode_manifest(view.origins, view.rows);
    }));
  });
  nb::class_<SegmentKey>(module, "SegmentKey")
      .def("__init__",
           [](SegmentKey* self, const nb::bytes& master, const nb::bytes& salt, bool encrypts) {
             new (self) SegmentKey{secret_of(master), secret_of(salt), encrypts};
           })
      .def("open_manifest", [](const SegmentKey& self, uint64_t offset, nb::handle sealed,
                               nb::handle head, nb::handle out) {
        const Buffer from(sealed, PyBUF_SIMPLE);
        const Buffer associated(head, PyBUF_SIMPLE);
        const Buffer to(out, PyBUF_WRITABLE);
        const nb::gil_scoped_release released;
        return flash::Cipher::derive(self, flash::kManifestPurpose)
            ->open(offset, from.bytes(), associated.bytes(), to.bytes());
      });
}

void bind_files(nb::module_& module) {
  nb::class_<SourceHandle>(module, "Source")
      .def_static("directory",
                  [](const nb::bytes& path, size_t max_readers) {
                    return SourceHandle{
                        std::make_shared<flash::DirectorySource>(string_of(path), max_readers)};
                  })
      .def_static(
          "calling",
          [](ReadCall read, size_t max_readers) {
            return SourceHandle{std::make_shared<PythonSource>(std::move(read), max_readers)};
          })
      .def_prop_rw(
          "readable", [](const SourceHandle& self) { return self.source->readable.load(); },
          [](SourceHandle& self, bool readable) { self.source->readable = readable; })
      .def_prop_ro("bytes_read",
                   [](const SourceHandle& self) { return self.source->bytes_read.load(); });
  module.attr("MAX_OPEN_SEGMENTS") = SegmentFiles::kMaxOpen;
  nb::class_<SegmentFiles>(module, "SegmentFiles")
      .def(nb::init<>())
      .def(
          "set",
          [](SegmentFiles& self, SegmentId id, uint64_t serial, const SegmentKey& key,
             const SourceHandle& source) { self.set(id, {serial, key, source.source}); },
          WithoutGil())
      .def("remove", &SegmentFiles::remove, WithoutGil())
      .def(
          "close_idle",
          [](SegmentFiles& self, const SourceHandle& source, double seconds) {
            self.close_idle(*source.source, millis_of(seconds));
          },
          WithoutGil());
}

void bind_reader(nb::module_& module) {
  module.def("io_uring_problem", flash::ReadQueue::io_uring_problem);
  nb::class_<Reader>(module, "Reader")
      .def(nb::init<SegmentFiles&>(), nb::keep_alive<1, 2>())
      .def("serve",
           [](Reader& self, TierPort& port, Tier tier, size_t batch_bytes, nb::handle report) {
             const nb::gil_scoped_release released;
             self.serve(port, tier, batch_bytes,
                        [&](SegmentId id, const Reader::SegmentErrors& trouble) {
                          const nb::gil_scoped_acquire acquired;
                          report(id, trouble.damaged_blocks, exception_of(trouble.error));
                        });
           })
      .def("unseal", [](Reader& self, SegmentId segment, const std::vector<OriginTuple>& origins,
                        const RowBytes& rows, nb::handle out) {
        const Buffer to(out, PyBUF_WRITABLE);
        Reader::Result result = with_manifest(origins, rows, [&](ManifestView view) {
          return self.unseal(segment, view, to.bytes());
        });
        return nb::make_tuple(copy_of(result.outcomes),
                              exception_of(result.troubles[segment].error));
      });
}

void bind_need(nb::module_& module) {
  using SpaceNeeded = Writer::SpaceNeeded;
  nb::class_<SpaceNeeded>(module, "SpaceNeeded")
      .def_static("of_records",
                  [](const std::vector<OriginTuple>& origins, const RowBytes& rows) {
                    return with_manifest(origins, rows, [](ManifestView view) {
                      size_t bytes = 0;
                      for (const Row& row : view.rows) bytes += row.length - flash::kTagBytes;
                      return SpaceNeeded::of(view.origins, view.rows.size(), bytes);
                    });
                  })
      .def_prop_ro("segment_bytes", &SpaceNeeded::segment_bytes);
}

void bind_writer(nb::module_& module) {
  using ChooseCall = std::function<flash::Codec(nb::bytes)>;
  using SinkCall = std::function<void(SinkArray, uint64_t)>;
  nb::class_<Writer>(module, "Writer")
      .def("__init__",
           [](Writer* self, const ChooseCall& choose) {
             new (self) Writer([choose](const std::string& space) {
               const nb::gil_scoped_acquire acquired;
               return choose(bytes_of(space));
             });
           })
      .def("begin", [](Writer& self, SegmentId segment, const SegmentKey& key, uint64_t size,
                       int fd) { self.begin(segment, key, size, Writer::sink_for(fd)); })
      .def("begin",
           [](Writer& self, SegmentId segment, const SegmentKey& key, uint64_t size,
              const SinkCall& sink) {
             self.begin(segment, key, size, [sink](ConstBytes bytes, uint64_t offset) {
               const nb::gil_scoped_acquire acquired;
               sink(SinkArray(bytes.data(), {bytes.size()}, nb::none()), offset);
             });
           })
      .def("fits", &Writer::fits)
      .def(
          "need_of",
          [](Writer& self, TierPort& port, Batch& batch, int least_worth, uint64_t largest_block) {
            return self.need_of(port, batch, {least_worth, largest_block});
          },
          WithoutGil())
      .def("write_behind",
           [](Writer& self, TierPort& port, Batch& batch, int least_worth, uint64_t largest_block,
              uint64_t purges, size_t extent_bytes) {
             as_os_error([&] {
               const nb::gil_scoped_release released;
               self.write_behind(port, batch, {least_worth, largest_block}, purges, extent_bytes);
             });
           })
      .def("append",
           [](Writer& self, const std::vector<OriginTuple>& origins, const RowBytes& rows,
              nb::handle payloads, const Vector<int64_t>& starts) {
             const Buffer from(payloads, PyBUF_SIMPLE);
             as_os_error([&] {
               with_manifest(origins, rows, [&](ManifestView view) {
                 std::vector<ConstBytes> each;
                 each.reserve(view.rows.size());
                 for (size_t i = 0; i < view.rows.size(); ++i) {
                   each.emplace_back(
                       from.bytes().subspan(starts(i), view.rows[i].length - flash::kTagBytes));
                 }
                 self.append(view, each);
               });
             });
           })
      .def("write_footer",
           [](Writer& self) {
             as_os_error([&] {
               const nb::gil_scoped_release released;
               self.write_footer();
             });
           })
      .def_prop_ro("length", &Writer::length)
      .def_prop_ro("records", [](const Writer& self) { return self.rows().size(); })
      .def("origins", [](const Writer& self) { return tuples_of(self.origins()); })
      .def("rows", [](const Writer& self) { return copy_of(self.rows()); })
      .def("take_refusals", [](Writer& self) {
        const auto [oversized, turned_away] = self.take_refusals();
        return std::pair(oversized, turned_away);
      });
}

}  // namespace

void bind_flash(nb::module_& module) {
  module.def("give_way_to_wakeups", give_way_to_wakeups);
  module.def("release_free_memory", [] { malloc_trim(0); }, WithoutGil());
  bind_format(module);
  bind_files(module);
  bind_reader(module);
  bind_need(module);
  bind_writer(module);
}

}  // namespace ctxmem::python
