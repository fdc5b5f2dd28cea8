// Scores three rows of ids with the model of docs/quick-start.md, through cgo.
//
//	export CGO_CFLAGS="-I$PWD/model.tvm" CGO_LDFLAGS="-L$PWD/model.tvm -Wl,-rpath,$PWD/model.tvm"
//	go run score.go model.tvm
package main

/*
#cgo LDFLAGS: -ltvm_sparse
#include <stdlib.h>
#include "tvm_sparse.h"
*/
import "C"

import (
	"errors"
	"fmt"
	"log"
	"os"
	"unsafe"
)

func asError(status C.tse_status, message *C.char) error {
	if status == C.TSE_OK {
		return nil
	}
	defer C.tse_free_error(message)
	return errors.New(C.GoString(message))
}

// Go's memory may not hold pointers that C reads, so a request is built in C's.
type request struct{ blocks []unsafe.Pointer }

func (r *request) words(values ...int64) *C.int64_t {
	block := C.malloc(C.size_t(8*len(values) + 1))
	r.blocks = append(r.blocks, block)
	copy(unsafe.Slice((*int64)(block), len(values)), values)
	return (*C.int64_t)(block)
}

func (r *request) tensor(spec *C.tse_spec, values []int64, shape ...int64) C.tse_tensor {
	return C.tse_tensor{
		name:  spec.name,
		_type: C.TSE_INT64,
		rank:  C.int64_t(len(shape)),
		shape: r.words(shape...),
		data:  unsafe.Pointer(r.words(values...)),
	}
}

func (r *request) free() {
	for _, block := range r.blocks {
		C.free(block)
	}
}

// Any number of goroutines may call score on one model.
func score(model *C.tse_model, rows [][]int64) ([]float32, error) {
	var indices, ids []int64
	var longest int64
	for row, items := range rows {
		for column, id := range items {
			indices, ids = append(indices, int64(row), int64(column)), append(ids, id)
		}
		if int64(len(items)) > longest {
			longest = int64(len(items))
		}
	}
	var r request
	defer r.free()
	entries := int64(len(ids))
	inputs := []C.tse_tensor{
		r.tensor(C.tse_input(model, 0), indices, entries, 2),
		r.tensor(C.tse_input(model, 1), ids, entries),
		r.tensor(C.tse_input(model, 2), []int64{int64(len(rows)), longest}, 2),
	}
	var outputs *C.tse_tensor
	var message *C.char
	status := C.tse_run(model, &inputs[0], C.int64_t(len(inputs)), &outputs, &message)
	if err := asError(status, message); err != nil {
		return nil, err
	}
	defer C.tse_free_outputs(outputs)
	return append([]float32{}, unsafe.Slice((*float32)(outputs.data), *outputs.shape)...), nil
}

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: score MODEL")
	}
	folder := C.CString(os.Args[1])
	defer C.free(unsafe.Pointer(folder))
	var model *C.tse_model
	var message *C.char
	status := C.tse_open(folder, 0, 0, &model, &message)
	if err := asError(status, message); err != nil {
		log.Fatal(err)
	}
	defer C.tse_close(model)

	scores, err := score(model, [][]int64{{3, 7}, {}, {999}})
	if err != nil {
		log.Fatal(err)
	}
	for _, value := range scores {
		fmt.Printf("%.6f\n", value)
	}
	_, err = score(model, [][]int64{{1000}})
	fmt.Println(err)
}
