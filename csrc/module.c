/* The Python module, which _kernels.pyi documents. Only this file knows Python. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <string.h>

#include "jpeg_index.h"
#include "recipe.h"

static const Kernels *kernels;
static bool like_pillow_13;

static bool refuse(const char *message) {
    PyErr_SetString(PyExc_ValueError, message);
    return false;
}

static bool describe_batch(Batch *batch, const Py_buffer *out, PyObject *floats) {
    static const char formats[] = {[UINT8] = 'B', [FLOAT32] = 'f', [FLOAT16] = 'e', [BFLOAT16] = 'H', 0};
    const char *format = strlen(out->format) == 1 ? strchr(formats, out->format[0]) : NULL;
    if (!format || (uintptr_t)out->buf % out->itemsize)
        return refuse("out must hold aligned uint8, float32, float16, or uint16 for bfloat16");
    if (out->ndim != 3 && out->ndim != 4)
        return refuse("out must have 3 dimensions for one image, or 4 for a batch");
    const Py_ssize_t *shape = out->shape + out->ndim - 3, *sides = batch->channels_last ? shape : shape + 1;
    Py_ssize_t channels = shape[batch->channels_last ? 2 : 0];
    if ((channels != 1 && channels != 3) || sides[0] > MAX_SIDE || sides[1] > MAX_SIDE)
        return refuse("out must have 1 or 3 channels, and sides of at most 2**24");
    batch->data = out->buf;
    batch->count = out->ndim == 4 ? out->shape[0] : 1;
    batch->channels = (int)channels;
    batch->height = (int)sides[0];
    batch->width = (int)sides[1];
    Dtype dtype = (Dtype)(format - formats);
    const char *table = PyBytes_Check(floats) ? PyBytes_AsString(floats) : NULL;
    if (dtype != UINT8 && (!table || (uintptr_t)table % _Alignof(ChannelFloats) ||
                           (size_t)PyBytes_Size(floats) != channels * sizeof(ChannelFloats)))
        return refuse("a batch of floats needs a table of floats for each channel");
    set_conversions(kernels, batch, dtype, (const void *)table);
    return true;
}

/* Find the memory from an array's first byte to its last. A crop of a larger array has gaps in between. */
static bool find_span(const Py_buffer *view, Bytes *span) {
    *span = (Bytes){view->buf, view->len};
    if (!view->len || !view->strides)
        return true;
    span->size = view->itemsize;
    for (int axis = 0; axis < view->ndim; axis++) {
        if (view->strides[axis] < 0 && view->shape[axis] > 1)
            return refuse("a source must not have negative strides");
        span->size += (view->shape[axis] - 1) * view->strides[axis];
    }
    return true;
}

/* Return the positions of the rows that were not decoded. */
static PyObject *render_table(const Py_buffer *table, Renderer *renderer) {
    Py_ssize_t count = table->len / (Py_ssize_t)sizeof(Row), done = 0;
    if (table->len % sizeof(Row))
        return PyErr_Format(PyExc_ValueError, "rows must have the dtype ROW");
    Outcome *outcomes = PyMem_Malloc(count * sizeof(Outcome));
    if (!outcomes)
        return PyErr_NoMemory();

    PyThreadState *thread = PyEval_SaveThread();
    for (; done < count; done++) {
        Row row; /* A copy, so that no other thread can change it once it is checked. */
        memcpy(&row, (const char *)table->buf + done * sizeof row, sizeof row);
        outcomes[done] = render_recipe(renderer, &row);
        if (renderer->fault)
            break;
    }
    close_renderer(renderer);
    PyEval_RestoreThread(thread);

    const char *fault = renderer->fault;
    PyObject *left =
        fault ? PyErr_Format(PyExc_ValueError, "cannot render row %zd: %s", done, fault) : PyList_New(0);
    for (Py_ssize_t i = 0; left && i < done; i++) {
        if (outcomes[i] == RENDERED)
            continue;
        PyObject *position = outcomes[i] == NOT_DECODED ? PyLong_FromSsize_t(i) : PyErr_NoMemory();
        if (!position || PyList_Append(left, position) < 0)
            Py_CLEAR(left);
        Py_XDECREF(position);
    }
    PyMem_Free(outcomes);
    return left;
}

static PyObject *render_from(const Py_buffer *table, PyObject *objects, Renderer *renderer) {
    Py_ssize_t count = PyTuple_Size(objects), held = 0;
    Py_buffer *views = PyMem_Malloc(count * sizeof(Py_buffer));
    Bytes *sources = PyMem_Malloc(count * sizeof(Bytes));
    bool usable = views && sources;
    if (!usable)
        PyErr_NoMemory();
    while (usable && held < count) {
        usable = PyObject_GetBuffer(PyTuple_GetItem(objects, held), &views[held], PyBUF_STRIDES) == 0;
        if (usable) {
            usable = find_span(&views[held], &sources[held]);
            held++;
        }
    }
    renderer->sources = sources;
    renderer->source_count = count;
    PyObject *result = usable ? render_table(table, renderer) : NULL;
    while (held)
        PyBuffer_Release(&views[--held]);
    PyMem_Free(views);
    PyMem_Free(sources);
    return result;
}

static PyObject *render(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer table, out, edits = {0}, quantiles = {0};
    PyObject *sources, *target, *floats, *result = NULL;
    int channels_last, bypass_cache = false;
    if (!PyArg_ParseTuple(arguments, "y*O!OpO|py*y*", &table, &PyTuple_Type, &sources, &target,
                          &channels_last, &floats, &bypass_cache, &edits, &quantiles))
        return NULL;
    if (PyObject_GetBuffer(target, &out, PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE | PyBUF_FORMAT) == 0) {
        Batch batch = {
            .channels_last = channels_last, .bypass_cache = bypass_cache, .like_pillow_13 = like_pillow_13};
        Renderer renderer = {.kernels = kernels,
                             .batch = &batch,
                             .edits = {edits.buf, edits.len},
                             .quantiles = {quantiles.buf, quantiles.len}};
        if (describe_batch(&batch, &out, floats))
            result = render_from(&table, sources, &renderer);
        PyBuffer_Release(&out);
    }
    PyBuffer_Release(&table);
    PyBuffer_Release(&edits);
    PyBuffer_Release(&quantiles);
    return result;
}

static PyObject *repack(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer source, target;
    if (!PyArg_ParseTuple(arguments, "y*w*", &source, &target))
        return NULL;
    bool widens = source.len < target.len;
    size_t narrow = widens ? source.len : target.len, wide = widens ? target.len : source.len;
    bool fits = narrow % 3 == 0 && wide == narrow / 3 * 4;
    if (fits)
        (widens ? kernels->widen : kernels->narrow)(source.buf, narrow / 3, target.buf);
    PyBuffer_Release(&source);
    PyBuffer_Release(&target);
    return fits ? Py_NewRef(Py_None)
                : PyErr_Format(PyExc_ValueError, "one buffer must have 3 bytes a pixel, and the other 4");
}

static PyObject *jpeg_index(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer file;
    if (!PyArg_ParseTuple(arguments, "y*", &file))
        return NULL;
    Jpeg jpeg;
    size_t size = jpeg_parse(&jpeg, (Bytes){file.buf, file.len}) ? jpeg_index_size(&jpeg) : 0;
    PyObject *index = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)size);
    if (index && size) {
        uint8_t *bytes = (uint8_t *)PyBytes_AsString(index);
        PyThreadState *thread = PyEval_SaveThread();
        bool written = jpeg_write_index(&jpeg, bytes);
        PyEval_RestoreThread(thread);
        if (!written) {
            Py_DECREF(index);
            index = PyBytes_FromStringAndSize(NULL, 0);
        }
    }
    PyBuffer_Release(&file);
    return index;
}

/* Replace each (offset, length) by the (height, width) of the JPEG there. */
static bool measure_all(Bytes source, uint8_t *pairs, size_t count) {
    for (size_t i = 0; i < count; i++) {
        uint64_t pair[2];
        memcpy(pair, pairs + i * sizeof pair, sizeof pair);
        if (pair[0] > source.size || pair[1] > source.size - pair[0])
            return false;
        Jpeg jpeg;
        bool is_jpeg = jpeg_parse(&jpeg, (Bytes){source.data + pair[0], pair[1]});
        pair[0] = is_jpeg ? jpeg.height : 0;
        pair[1] = is_jpeg ? jpeg.width : 0;
        memcpy(pairs + i * sizeof pair, pair, sizeof pair);
    }
    return true;
}

static PyObject *jpeg_sizes(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer source, pairs;
    if (!PyArg_ParseTuple(arguments, "y*w*", &source, &pairs))
        return NULL;
    size_t count = pairs.len / (2 * sizeof(uint64_t));
    /* One header takes less time than handing the GIL over. */
    PyThreadState *thread = count > 1 ? PyEval_SaveThread() : NULL;
    bool inside = measure_all((Bytes){source.buf, source.len}, pairs.buf, count);
    if (thread)
        PyEval_RestoreThread(thread);
    PyBuffer_Release(&source);
    PyBuffer_Release(&pairs);
    return inside ? Py_NewRef(Py_None)
                  : PyErr_Format(PyExc_ValueError, "a payload reaches outside its buffer");
}

static PyObject *use_portable(PyObject *Py_UNUSED(module), PyObject *flag) {
    kernels = flag == Py_True ? &portable_kernels : best_kernels();
    return Py_NewRef(Py_None);
}

static PyObject *match_pillow(PyObject *Py_UNUSED(module), PyObject *major_version) {
    like_pillow_13 = PyLong_AsLong(major_version) >= 13;
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *instruction_set(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    return PyUnicode_FromString(kernels->name);
}

static PyMethodDef functions[] = {
    {"render", render, METH_VARARGS, NULL},
    {"repack", repack, METH_VARARGS, NULL},
    {"jpeg_index", jpeg_index, METH_VARARGS, NULL},
    {"jpeg_sizes", jpeg_sizes, METH_VARARGS, NULL},
    {"use_portable", use_portable, METH_O, NULL},
    {"match_pillow", match_pillow, METH_O, NULL},
    {"instruction_set", instruction_set, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernels", .m_methods = functions};

PyMODINIT_FUNC PyInit__kernels(void) {
    kernels = best_kernels();
    return PyModule_Create(&definition);
}
