#pragma once

#include <infiniband/verbs.h>

#include <atomic>
#include <cstring>
#include <memory>
#include <string>

#include "movers/verbs.h"

namespace ctxmem::rdma {

// The exported functions of libibverbs. Posting and polling are inline calls through the context.
struct Library {
  // Throws Refusal if the library is not installed.
  static const Library& get();

  decltype(&ibv_get_device_list) get_device_list;
  decltype(&ibv_free_device_list) free_device_list;
  decltype(&ibv_open_device) open_device;
  decltype(&ibv_close_device) close_device;
  decltype(&ibv_query_device) query_device;
  int (*query_port)(ibv_context*, uint8_t, ibv_port_attr*);
  decltype(&_ibv_query_gid_table) query_gid_table;
  decltype(&ibv_query_pkey) query_pkey;
  decltype(&ibv_get_async_event) get_async_event;
  decltype(&ibv_ack_async_event) ack_async_event;
  decltype(&ibv_alloc_pd) alloc_pd;
  decltype(&ibv_dealloc_pd) dealloc_pd;
  decltype(&ibv_reg_mr_iova2) reg_mr;
  decltype(&ibv_reg_dmabuf_mr) reg_dmabuf_mr;
  decltype(&ibv_dereg_mr) dereg_mr;
  decltype(&ibv_create_comp_channel) create_comp_channel;
  decltype(&ibv_destroy_comp_channel) destroy_comp_channel;
  decltype(&ibv_create_cq) create_cq;
  decltype(&ibv_destroy_cq) destroy_cq;
  decltype(&ibv_get_cq_event) get_cq_event;
  decltype(&ibv_ack_cq_events) ack_cq_events;
  decltype(&ibv_create_qp) create_qp;
  decltype(&ibv_modify_qp) modify_qp;
  decltype(&ibv_destroy_qp) destroy_qp;
  decltype(&ibv_wc_status_str) wc_status_str;
};

[[noreturn]] void fail(const std::string& what, int error);

// Verbs wants unused fields zero, also those whose enum has no such value.
template <typename T>
T zeroed() {
  T value;
  std::memset(&value, 0, sizeof value);
  return value;
}

template <typename T>
using Owned = std::unique_ptr<T, int (*)(T*)>;

template <typename T>
Owned<T> own(T* made, int (*destroy)(T*), const char* what) {
  if (made == nullptr) fail(what, errno);
  return {made, destroy};
}

// What a queue pair or a registration must keep alive.
struct Domain {
  Owned<ibv_context> context;
  Owned<ibv_pd> pd;
  ibv_device_attr limits;
  std::atomic<unsigned> queues_made = 0;
};

std::unique_ptr<QueuePair> make_queue_pair(std::shared_ptr<Domain> domain, const Path& path,
                                           Role role, const wire::FabricOptions& options);

}  // namespace ctxmem::rdma
