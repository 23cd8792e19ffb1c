cmake_minimum_required(VERSION 3.22...3.31)
project(ctxmem LANGUAGES NONE)

option(CTXMEM_STRICT "Make warnings errors, and require the optional libraries" OFF)
option(CTXMEM_TESTS "Build native_tests instead of the Python module" OFF)
option(CTXMEM_BENCH "Build bench_scale instead of the Python module" OFF)
option(CTXMEM_FUZZ "Build the fuzzers instead of the Python module; needs Clang" OFF)
set(CTXMEM_SANITIZE "" CACHE STRING "Sanitizers to build with, as in address,undefined")

# The leading spaces keep CMake from wrapping the command.
function(report_missing level what packages)
  message(${level} "${what} On Debian or Ubuntu, run:\n  sudo apt-get install ${packages}\n")
endfunction()

if(NOT CMAKE_BUILD_TYPE AND NOT CTXMEM_SANITIZE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  unset(CMAKE_CXX_COMPILER CACHE)
  report_missing(FATAL_ERROR "ctxmem needs a C++20 compiler, and found none." g++)
endif()
enable_language(CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# A check that failed is forgotten, so that it runs again once the package is installed.
include(CheckCXXSourceCompiles)
function(check_compiles source result)
  if(NOT ${result})
    unset(${result} CACHE)
    check_cxx_source_compiles("${source}" ${result})
  endif()
endfunction()

check_compiles("#include <bit>
  #include <source_location>
  int main() { return std::bit_cast<int>(std::source_location::current().line()); }"
  CTXMEM_HAS_CXX20)
if(NOT CTXMEM_HAS_CXX20)
  report_missing(FATAL_ERROR
    "ctxmem needs C++20 (GCC 11, Clang 16 or later); ${CMAKE_CXX_COMPILER} lacks it." g++)
endif()

find_program(CTXMEM_CCACHE ccache)
if(CTXMEM_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CTXMEM_CCACHE})
endif()

if(CTXMEM_SANITIZE)
  add_compile_options(-fsanitize=${CTXMEM_SANITIZE} -fno-sanitize-recover=all -O1 -g1
                      -fno-omit-frame-pointer -D_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${CTXMEM_SANITIZE})
endif()

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} native/*.cc)
list(FILTER core_sources EXCLUDE REGEX "^native/(bench|bindings|fuzz|tests)/")

if(CTXMEM_STRICT)
  set(if_missing FATAL_ERROR)
else()
  set(if_missing WARNING)
endif()

# Only the header is needed: the library is loaded at run time, by hosts that have it.
check_compiles("#include <infiniband/verbs.h>\nint main() {}" CTXMEM_HAS_VERBS)
if(CTXMEM_HAS_VERBS)
  list(REMOVE_ITEM core_sources native/movers/verbs_absent.cc)
elseif(CTXMEM_STRICT)
  report_missing(FATAL_ERROR "CTXMEM_STRICT needs infiniband/verbs.h." libibverbs-dev)
else()
  report_missing(WARNING "Building without RDMA: infiniband/verbs.h is missing." libibverbs-dev)
  list(REMOVE_ITEM core_sources native/movers/verbs_device.cc native/movers/verbs_queue_pair.cc)
endif()

find_package(OpenSSL 3.0 QUIET)
if(NOT OPENSSL_FOUND)
  report_missing(FATAL_ERROR "ctxmem needs OpenSSL 3, with its headers." libssl-dev)
endif()

# Here too only the header is needed.
check_compiles("#include <liburing.h>\nint main() {}" CTXMEM_HAS_LIBURING)
if(NOT CTXMEM_HAS_LIBURING)
  report_missing(${if_missing} "Reads from flash need liburing.h for deep queues." liburing-dev)
endif()

# Only its AES-GCM is linked in, so the module needs no more at run time.
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  find_library(CTXMEM_IPSEC_MB libIPSec_MB.a)
  if(CTXMEM_IPSEC_MB)
    set(CMAKE_REQUIRED_LIBRARIES ${CTXMEM_IPSEC_MB})
    check_compiles("#include <intel-ipsec-mb.h>
      extern \"C\" decltype(aes_gcm_pre_256_sse) aes_gcm_pre_256_vaes_avx512;
      int main() { aes_gcm_pre_256_vaes_avx512(nullptr, nullptr); }" CTXMEM_HAS_IPSEC_MB)
    unset(CMAKE_REQUIRED_LIBRARIES)
  endif()
  if(NOT CTXMEM_HAS_IPSEC_MB)
    report_missing(${if_missing} "With OpenSSL 3.0 alone, encryption is slow." libipsec-mb-dev)
  endif()
endif()

# Most of a build's time goes on the standard headers, so each folder is compiled as one file.
# Names in anonymous namespaces must therefore differ within a folder.
function(compile_by_folder target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  foreach(source IN LISTS ARGN)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME folder)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder})
  endforeach()
endfunction()

find_package(Threads REQUIRED)
add_library(ctxmem_core STATIC ${core_sources})
compile_by_folder(ctxmem_core ${core_sources})
target_include_directories(ctxmem_core PUBLIC native)
target_compile_options(ctxmem_core PUBLIC -Wall -Wextra $<$<BOOL:${CTXMEM_STRICT}>:-Werror>)
target_link_libraries(ctxmem_core PUBLIC Threads::Threads OpenSSL::SSL ${CMAKE_DL_LIBS})
if(CTXMEM_HAS_LIBURING)
  target_compile_definitions(ctxmem_core PRIVATE CTXMEM_HAS_LIBURING)
endif()
if(CTXMEM_HAS_IPSEC_MB)
  target_compile_definitions(ctxmem_core PRIVATE CTXMEM_HAS_IPSEC_MB)
  target_link_libraries(ctxmem_core PRIVATE ${CTXMEM_IPSEC_MB})
endif()
# A libstdc++ built for an old glibc, as conda's is, converts each wait to the wall clock. A wait
# without end then overflows, and spins with its lock held.
target_compile_definitions(ctxmem_core PUBLIC _GLIBCXX_USE_PTHREAD_COND_CLOCKWAIT=1)

if(CTXMEM_BENCH)
  add_executable(bench_scale native/bench/scale.cc native/bench/lock_clock.cc)
  target_link_libraries(bench_scale PRIVATE ctxmem_core
                        -Wl,--wrap=pthread_mutex_lock,--wrap=pthread_mutex_trylock
                        -Wl,--wrap=pthread_mutex_unlock)
  return()
endif()

if(CTXMEM_FUZZ)
  target_compile_options(ctxmem_core PUBLIC -fsanitize=fuzzer-no-link -Wno-deprecated-declarations)
  file(GLOB fuzzers CONFIGURE_DEPENDS native/fuzz/*.cc)
  foreach(source IN LISTS fuzzers)
    cmake_path(GET source STEM name)
    add_executable(fuzz_${name} ${source})
    target_link_libraries(fuzz_${name} PRIVATE ctxmem_core -fsanitize=fuzzer)
  endforeach()
  return()
endif()

if(CTXMEM_TESTS)
  if(CMAKE_CROSSCOMPILING)
    add_subdirectory(/usr/src/googletest googletest EXCLUDE_FROM_ALL)
    set(GTest_FOUND ON)
  else()
    find_package(GTest QUIET)
  endif()
  if(NOT GTest_FOUND)
    report_missing(FATAL_ERROR "The native tests need GoogleTest." libgtest-dev)
  endif()
  file(GLOB test_sources CONFIGURE_DEPENDS native/tests/*.cc)
  add_executable(native_tests ${test_sources})
  compile_by_folder(native_tests ${test_sources})
  # The core is what needs a release's flags. With a sanitizer, -O1 takes minutes to compile.
  if(CTXMEM_SANITIZE)
    target_compile_options(native_tests PRIVATE -O0)
  else()
    target_compile_options(native_tests PRIVATE -O1)
  endif()
  target_link_libraries(native_tests PRIVATE ctxmem_core GTest::gtest_main)
  return()
endif()

find_package(Python 3.10 QUIET COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
if(NOT Python_FOUND)
  report_missing(FATAL_ERROR "ctxmem needs Python 3.10 or later, with its headers." python3-dev)
endif()
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(nanobind CONFIG QUIET)
if(NOT nanobind_FOUND)
  message(FATAL_ERROR "ctxmem needs nanobind. Run:\n  ${Python_EXECUTABLE} -m pip install nanobind\n")
endif()

file(GLOB binding_sources CONFIGURE_DEPENDS native/bindings/*.cc)
# The stable ABI is used only where the wheel's tag asks for it, and Python is 3.12 or later.
nanobind_add_module(_native STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${binding_sources})
compile_by_folder(_native ${binding_sources})
target_link_libraries(_native PRIVATE ctxmem_core)
install(TARGETS _native LIBRARY DESTINATION ctxmem)
if(CTXMEM_HAS_IPSEC_MB)
  # Its symbols must not meet those of another copy in the same process.
  target_link_options(_native PRIVATE -Wl,--exclude-libs,libIPSec_MB.a)
  install(FILES /usr/share/doc/libipsec-mb-dev/copyright OPTIONAL DESTINATION ctxmem
          RENAME intel-ipsec-mb.LICENSE)
endif()
