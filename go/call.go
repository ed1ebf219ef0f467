package foreword

// #include <foreword.h>
import "C"

import (
	"bytes"
	"slices"
	"unsafe"
)

// Status says what kind of failure an Error is.
type Status int

// The statuses of foreword.h.
const (
	InvalidArgument Status = C.FOREWORD_INVALID_ARGUMENT
	TokenizerError  Status = C.FOREWORD_TOKENIZER_ERROR
	ParsingError    Status = C.FOREWORD_PARSING_ERROR
	MemoryError     Status = C.FOREWORD_MEMORY_ERROR
	UnknownError    Status = C.FOREWORD_UNKNOWN_ERROR
)

// Error is a failed call. Its message names the field and the fix.
type Error struct {
	Status  Status
	Message string
}

func (e *Error) Error() string { return "foreword: " + e.Message }

// call gathers what goes wrong in one call to C.
type call struct {
	message  **C.char
	holdsNUL string
}

// text gives a C string in Go's memory. For one that C would cut short it gives nil, which makes the call fail.
func (c *call) text(name string, value []byte) *C.char {
	if bytes.IndexByte(value, 0) >= 0 {
		c.holdsNUL = name
		return nil
	}
	terminated := append(slices.Clip(value), 0)
	return (*C.char)(unsafe.Pointer(&terminated[0]))
}

// errorOut is allocated apart from the call, since C may not be given memory that holds Go pointers.
func (c *call) errorOut() **C.char {
	c.message = new(*C.char)
	return c.message
}

func (c *call) check(status C.int) error {
	if status == C.FOREWORD_SUCCESS {
		return nil
	}
	message := takeString(*c.message)
	if c.holdsNUL != "" {
		message = c.holdsNUL + " holds a NUL byte, which C cannot take. Remove it."
	}
	return &Error{Status(status), message}
}

func takeString(text *C.char) string {
	defer C.foreword_free_string(text)
	return C.GoString(text)
}

func takeIDs(ids *C.uint32_t, length C.size_t) []uint32 {
	defer C.foreword_free_token_ids(ids, length)
	return slices.Clone(unsafe.Slice((*uint32)(ids), length))
}

func first(ids []uint32) *C.uint32_t { return (*C.uint32_t)(unsafe.SliceData(ids)) }

func flag(isSet bool) C.int {
	if isSet {
		return 1
	}
	return 0
}
