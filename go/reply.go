package foreword

// #include <foreword.h>
import "C"

import "encoding/json"

// Reply reads what a model generates for one request. Close it when done.
type Reply struct{ handle *C.ForewordReply }

// Event is a step of a reply. Type says which of the other fields are set.
type Event struct {
	Type       string   `json:"type"`
	Text       string   `json:"text"`        // text, reasoning, call_arguments, malformed_call
	Index      *int     `json:"index"`       // call_start, call_arguments, call_end; malformed_call, if it had started
	ID         string   `json:"id"`          // call_start
	Name       string   `json:"name"`        // call_start
	TokenIDs   []uint32 `json:"ids"`         // tokens
	Offsets    []int    `json:"offsets"`     // tokens
	Reason     string   `json:"reason"`      // finish
	StopReason any      `json:"stop_reason"` // finish: nil, the stop string, or the stop token's id
}

// NewReply starts the reply to a chat request in JSON.
func (t *Tokenizer) NewReply(request []byte) (*Reply, error) {
	var c call
	var handle *C.ForewordReply
	if err := c.check(C.foreword_reply_create(c.text("request", request), t.handle, &handle, c.errorOut())); err != nil {
		return nil, err
	}
	return &Reply{handle}, nil
}

// Feed takes the next ids. After a "finish" event, the engine can stop.
func (r *Reply) Feed(ids []uint32) ([]Event, error) {
	var c call
	var events *C.char
	if err := c.check(C.foreword_reply_feed(r.handle, first(ids), C.size_t(len(ids)), &events, c.errorOut())); err != nil {
		return nil, err
	}
	return takeEvents(events)
}

// Finish ends the reply for the engine's reason, such as "stop" or "length".
func (r *Reply) Finish(reason string) ([]Event, error) {
	var c call
	var events *C.char
	if err := c.check(C.foreword_reply_finish(r.handle, c.text("reason", []byte(reason)), &events, c.errorOut())); err != nil {
		return nil, err
	}
	return takeEvents(events)
}

// Close frees the reply. Later calls give an error.
func (r *Reply) Close() { C.foreword_reply_free(r.handle) }

func takeEvents(text *C.char) (events []Event, err error) {
	err = json.Unmarshal([]byte(takeString(text)), &events)
	return events, err
}
