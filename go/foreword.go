// Package foreword turns OpenAI-style chat requests into token ids, and generated ids back into a reply.
//
// It wraps libforeword. Build that with `foreword capi --out DIR`, and put DIR in PKG_CONFIG_PATH.
// Every value here may be shared between goroutines.
package foreword

// #cgo pkg-config: foreword
// #include <foreword.h>
import "C"

import (
	"encoding/json"
	"fmt"
)

// Tokenizer is a loaded model. Close it when done.
type Tokenizer struct{ handle *C.ForewordTokenizer }

// Prompt is what a model must be fed. Send an engine the ids, not the text.
type Prompt struct {
	Text       string
	TokenIDs   []uint32
	Constraint *Constraint // nil if the reply is free
}

// Constraint is what the reply must look like.
type Constraint struct {
	Kind  string // "json_schema" or "structural_tag"
	Value string // JSON
}

// Load takes a model's folder or a Hub id, and the options of Frontend.load, which may be nil.
func Load(model string, options map[string]any) (*Tokenizer, error) {
	if built := C.foreword_abi_version(); built != C.FOREWORD_ABI_VERSION {
		return nil, &Error{TokenizerError, fmt.Sprintf("libforeword has ABI version %d. Compile against its header.", built)}
	}
	if options == nil {
		options = map[string]any{}
	}
	encoded, err := json.Marshal(options)
	if err != nil {
		return nil, &Error{InvalidArgument, "options: " + err.Error()}
	}
	var c call
	var handle *C.ForewordTokenizer
	path, settings := c.text("model", []byte(model)), c.text("options", encoded)
	if err := c.check(C.foreword_tokenizer_create(path, settings, &handle, c.errorOut())); err != nil {
		return nil, err
	}
	return &Tokenizer{handle}, nil
}

// Close frees the model. Later calls give an error.
func (t *Tokenizer) Close() { C.foreword_tokenizer_free(t.handle) }

// Preprocess gives the prompt for a chat request in JSON.
func (t *Tokenizer) Preprocess(request []byte) (*Prompt, error) {
	var c call
	var text, constraint *C.char
	var ids *C.uint32_t
	var length C.size_t
	var count C.int32_t
	status := C.foreword_preprocess_chat_request_with_tokenizer(
		c.text("request", request), t.handle, &text, &ids, &length, &constraint, &count, c.errorOut())
	if err := c.check(status); err != nil {
		return nil, err
	}
	prompt := &Prompt{Text: takeString(text), TokenIDs: takeIDs(ids, length)}
	if constraint != nil {
		var pair [2]string
		if err := json.Unmarshal([]byte(takeString(constraint)), &pair); err != nil {
			return nil, err
		}
		prompt.Constraint = &Constraint{pair[0], pair[1]}
	}
	return prompt, nil
}

// Render gives all that an engine needs for a chat request: ids, sampling settings, constraint and media.
func (t *Tokenizer) Render(request []byte) (json.RawMessage, error) {
	var c call
	var render *C.char
	if err := c.check(C.foreword_render_chat_request(c.text("request", request), t.handle, &render, c.errorOut())); err != nil {
		return nil, err
	}
	return json.RawMessage(takeString(render)), nil
}

// Encode gives the ids of a plain text, in which control tokens keep their meaning.
func (t *Tokenizer) Encode(text string, addSpecialTokens bool) ([]uint32, error) {
	var c call
	var ids *C.uint32_t
	var length C.size_t
	err := c.check(C.foreword_tokenizer_encode(
		t.handle, c.text("text", []byte(text)), flag(addSpecialTokens), &ids, &length, c.errorOut()))
	return takeIDs(ids, length), err
}

// Decode gives the text of token ids.
func (t *Tokenizer) Decode(ids []uint32, skipSpecialTokens bool) (string, error) {
	var c call
	var text *C.char
	err := c.check(C.foreword_tokenizer_decode(
		t.handle, first(ids), C.size_t(len(ids)), flag(skipSpecialTokens), &text, c.errorOut()))
	return takeString(text), err
}
