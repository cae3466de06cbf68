package main

// #include <stdlib.h>
// #include "const.h"
import "C"

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"strings"
	"unsafe"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch"
	"github.com/headrace/headrace/safetensors"
)

type invalidError struct{ error }

func invalidf(format string, args ...any) error { return invalidError{fmt.Errorf(format, args...)} }

func is(target error) func(error) bool { return func(err error) bool { return errors.Is(err, target) } }

func isA[T error](err error) bool {
	_, ok := errors.AsType[T](err)
	return ok
}

// An error takes the first code that matches.
var codes = []struct {
	code    C.int32_t
	matches func(error) bool
}{
	{C.HEADRACE_INVALID, isA[invalidError]},
	{C.HEADRACE_INVALID, is(safetensors.ErrFormat)},
	{C.HEADRACE_INVALID, is(safetensors.ErrAmbiguous)},
	{C.HEADRACE_INVALID, is(dispatch.ErrShards)},
	{C.HEADRACE_CANCELLED, is(context.Canceled)},
	{C.HEADRACE_KEY_MISMATCH, is(headrace.ErrKeyMismatch)},
	{C.HEADRACE_NO_PATH, isA[*headrace.PathError]},
	{C.HEADRACE_NO_PATH, isA[*headrace.UnsupportedError]},
	{C.HEADRACE_PEER_LOST, is(headrace.ErrPeerLost)},
	{C.HEADRACE_PEER_LOST, is(dispatch.ErrRankLost)},
	{C.HEADRACE_TIMEOUT, is(dispatch.ErrRankLate)},
	{C.HEADRACE_TIMEOUT, is(os.ErrDeadlineExceeded)},
	{C.HEADRACE_TIMEOUT, is(context.DeadlineExceeded)},
	{C.HEADRACE_CLOSED, is(net.ErrClosed)},
	{C.HEADRACE_EXPORT_CLOSED, is(headrace.ErrExportClosed)},
	{C.HEADRACE_CHANGED, is(headrace.ErrExportChanged)},
	{C.HEADRACE_CHANGED, is(dispatch.ErrChanged)},
	{C.HEADRACE_VERSION, is(dispatch.ErrUnexpected)},
	{C.HEADRACE_RIGHTS, is(headrace.ErrRights)},
	{C.HEADRACE_RIGHTS, is(errReadOnly)},
	{C.HEADRACE_RANGE, is(headrace.ErrRange)},
	{C.HEADRACE_STORAGE, is(headrace.ErrStorage)},
	{C.HEADRACE_NOT_FOUND, is(headrace.ErrNoListener)},
	{C.HEADRACE_NOT_FOUND, is(headrace.ErrNoGPU)},
	{C.HEADRACE_NOT_FOUND, is(fs.ErrNotExist)},
	{C.HEADRACE_UNREACHABLE, isA[*net.DNSError]},
	{C.HEADRACE_UNREACHABLE, func(err error) bool {
		failure, ok := errors.AsType[*os.SyscallError](err)
		return ok && failure.Syscall == "connect"
	}},
	{C.HEADRACE_STORAGE, isA[*fs.PathError]},
}

// fail returns err in one allocation, with the message behind the struct.
func fail(err error) *C.headrace_error {
	if err == nil {
		return nil
	}
	message := strings.ReplaceAll(err.Error(), "\x00", `\0`) + "\x00"
	block := C.malloc(C.size_t(C.sizeof_headrace_error + len(message)))
	text := unsafe.Add(block, C.sizeof_headrace_error)
	copy(unsafe.Slice((*byte)(text), len(message)), message)
	store((*C.headrace_error)(block), C.headrace_error{code: codeOf(err), message: (*C.char)(text)})
	return (*C.headrace_error)(block)
}

func codeOf(err error) C.int32_t {
	for _, kind := range codes {
		if kind.matches(err) {
			return kind.code
		}
	}
	return C.HEADRACE_FAILED
}

// message is nil for no error, which JSON shows as null.
func message(err error) any {
	if err == nil {
		return nil
	}
	return err.Error()
}
