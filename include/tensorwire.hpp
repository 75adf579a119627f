// Owning wrappers for the handles of tensorwire.h, for C++17. SPDX-License-Identifier: Apache-2.0
//
// They add ownership and nothing else: call the C functions, and check their statuses.
//
//     tw::Peer peer;
//     tw_status status = tw_peer_connect(address, nullptr, peer.out());
//     ...
//     status = tw_peer_delete(peer, keys, count, TW_ALL_VERSIONS);

#ifndef TENSORWIRE_HPP
#define TENSORWIRE_HPP

#include <utility>

#include "tensorwire.h"

namespace tw {

// The one owner of a handle, as std::unique_ptr is of a pointer, and with its thread rules.
template <class Handle, tw_status (*Free)(Handle)>
class Owned {
public:
    Owned() noexcept = default;
    explicit Owned(Handle handle) noexcept : handle_(handle) {}
    Owned(Owned &&other) noexcept : handle_(other.release()) {}
    Owned &operator=(Owned &&other) noexcept {
        reset(other.release());
        return *this;
    }
    ~Owned() { reset(); }

    // The handle, still owned by this object. A temporary does not convert: its handle would
    // dangle.
    Handle get() const noexcept { return handle_; }
    operator Handle() const & noexcept { return handle_; }
    operator Handle() const && = delete;

    explicit operator bool() const noexcept { return handle_.id != 0; }

    // Frees the handle, and gives the place for a call to store a new one.
    Handle *out() noexcept {
        reset();
        return &handle_;
    }

    // Gives up the handle, which the caller then frees.
    [[nodiscard]] Handle release() noexcept { return std::exchange(handle_, Handle{}); }

    // Frees the handle, and takes over another.
    void reset(Handle handle = Handle{}) noexcept { Free(std::exchange(handle_, handle)); }

private:
    Handle handle_{};
};

using Node = Owned<tw_node, tw_node_free>;
using Peer = Owned<tw_peer, tw_peer_free>;
// Closing its peer closes a group too, so declare it after the peer.
using Group = Owned<tw_group, tw_group_free>;
using View = Owned<tw_view, tw_view_free>;
using Tensor = Owned<tw_tensor, tw_tensor_free>;
// Destroying a running op cancels it and waits, so declare it after the memory that it uses.
using Op = Owned<tw_op, tw_op_free>;
using OpList = Owned<tw_op_list, tw_op_list_free>;
using Queue = Owned<tw_queue, tw_queue_free>;
using Pool = Owned<tw_pool, tw_pool_free>;
using Request = Owned<tw_request, tw_request_free>;
using Reservation = Owned<tw_reservation, tw_reservation_free>;

}  // namespace tw

#endif  // TENSORWIRE_HPP
