// Python bindings. kvcached/memory/_native.pyi describes them.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "mapper.hpp"

namespace nb = nanobind;
using namespace nb::literals;
using namespace kvcached;

namespace {

// Python objects hold C++ references, never the other way round, so the mapper's thread can drop
// the last one without the GIL.
struct PyBackend {
  std::shared_ptr<Backend> backend;
};

struct PyCudaBackend : PyBackend {
  GpuBackend& gpu() const { return static_cast<GpuBackend&>(*backend); }
};

struct PyReservation {
  std::shared_ptr<Reservation> reservation;
};

// The array owns a reference, so its addresses stay reserved for as long as any view of it lives.
nb::ndarray<nb::array_api, uint8_t> view(nb::handle_t<PyReservation> self, size_t offset,
                                         size_t size) {
  Reservation& reservation = *nb::cast<PyReservation&>(self).reservation;
  reservation.check_inside({offset, size});
  const nb::capsule owner(self.inc_ref().ptr(), [](void* pointer) noexcept {
    const nb::object viewed = nb::steal(static_cast<PyObject*>(pointer));
    --nb::inst_ptr<PyReservation>(viewed)->reservation->views;
  });
  ++reservation.views;
  const auto [type, index] = reservation.backend().dlpack_device();
  return {reinterpret_cast<void*>(reservation.address() + offset),
          {size}, owner, {}, nb::dtype<uint8_t>(), type, index};
}

}  // namespace

NB_MODULE(_native, m) {
  using unlocked = nb::call_guard<nb::gil_scoped_release>;
  // Engines keep their memory until the process ends.
  nb::set_leak_warnings(false);
  nb::exception<DeviceError>(m, "DeviceError", PyExc_RuntimeError);

  nb::class_<PyBackend>(m, "Backend")
      .def_prop_ro("granule", [](const PyBackend& self) { return self.backend->granule(); })
      .def_prop_ro("backed_bytes",
                   [](const PyBackend& self) { return self.backend->backed_bytes.load(); });

  nb::class_<PyCudaBackend, PyBackend>(m, "CudaBackend")
      .def_prop_ro("uuid", [](const PyCudaBackend& self) { return self.gpu().uuid(); })
      .def("total_bytes", [](const PyCudaBackend& self) { return self.gpu().total_bytes(); })
      .def("free_bytes", [](const PyCudaBackend& self) { return self.gpu().free_bytes(); },
           unlocked());

  m.def("host_backend", [] { return PyBackend{make_host_backend()}; });
  m.def("cuda_backend", [](int ordinal) { return PyCudaBackend{{make_cuda_backend(ordinal)}}; },
        "ordinal"_a, unlocked());

  nb::class_<PyReservation>(m, "Reservation", nb::is_weak_referenceable())
      .def("__init__",
           [](PyReservation* self, const PyBackend& backend, size_t size) {
             new (self) PyReservation{std::make_shared<Reservation>(backend.backend, size)};
           },
           "backend"_a, "size"_a)
      .def_prop_ro("address", [](const PyReservation& self) { return self.reservation->address(); })
      .def_prop_ro("size", [](const PyReservation& self) { return self.reservation->size(); })
      .def_prop_ro("backed_bytes",
                   [](const PyReservation& self) { return self.reservation->backed_bytes(); })
      .def_prop_ro("views", [](const PyReservation& self) { return self.reservation->views.load(); })
      .def("view", view, "offset"_a, "size"_a);

  nb::class_<Job>(m, "Job")
      .def_prop_ro("done", [](const Job& job) { return job.wait(0); })
      .def("wait", &Job::wait, "seconds"_a, unlocked())
      .def_prop_ro("error", [](const Job& job) { return job.wait(0) ? job.outcome().error : ""; })
      .def_prop_ro("seconds",
                   [](const Job& job) { return job.wait(0) ? job.outcome().seconds : 0.0; });

  nb::class_<Mapper>(m, "Mapper")
      .def("__init__",
           [](Mapper* self, const PyReservation& reservation, int notify) {
             new (self) Mapper(reservation.reservation, notify);
           },
           "reservation"_a, "notify"_a)
      .def("back", &Mapper::back, "holes"_a, "stale"_a = Extents{}, "after"_a.none() = nb::none())
      .def("release", &Mapper::release, "extents"_a);
}
