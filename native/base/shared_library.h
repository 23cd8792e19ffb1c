#pragma once

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace ctxmem {

// A library that not every host needs, and that is therefore loaded at run time. It is never
// unloaded.
class SharedLibrary {
 public:
  // Throws std::runtime_error, which names the Debian package, if the library is missing.
  SharedLibrary(const std::string& file, const std::string& package)
      : handle_(dlopen(file.c_str(), RTLD_NOW)), file_(file) {
    if (handle_ == nullptr) {
      throw std::runtime_error(file + " is missing: run `sudo apt-get install " + package + "`");
    }
  }

  template <typename Function>
  Function* find(const std::string& name) const {
    void* found = dlsym(handle_, name.c_str());
    if (found == nullptr) throw std::runtime_error(file_ + " is too old: it has no " + name);
    return reinterpret_cast<Function*>(found);
  }

 private:
  void* handle_;
  std::string file_;
};

}  // namespace ctxmem
