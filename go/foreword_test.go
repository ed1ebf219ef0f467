package foreword

import (
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
)

// tests/wide/capi/test_programs.py writes a small model, and beside it what transformers and tokenizers give.
type reference struct {
	Request json.RawMessage
	Text    string
	IDs     []uint32
	Reply   []uint32
}

func load(t *testing.T, options map[string]any) (*Tokenizer, reference) {
	t.Helper()
	folder := os.Getenv("FOREWORD_TEST_MODEL")
	data, err := os.ReadFile(filepath.Join(folder, "reference.json"))
	if err != nil {
		t.Fatalf("%v: run this through `make test-wide`", err)
	}
	var want reference
	if err := json.Unmarshal(data, &want); err != nil {
		t.Fatal(err)
	}
	tokenizer := must(Load(folder, options))
	t.Cleanup(tokenizer.Close)
	return tokenizer, want
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func expectFailure(t *testing.T, err error, status Status, word string) {
	t.Helper()
	var failure *Error
	if !errors.As(err, &failure) || failure.Status != status || !strings.Contains(failure.Message, word) {
		t.Errorf("got %#v, want status %d and %q", err, status, word)
	}
}

func TestGoroutinesGetTheReferencePrompt(t *testing.T) {
	tokenizer, want := load(t, nil)
	var group sync.WaitGroup
	for range [8]int{} {
		group.Add(1)
		go func() {
			defer group.Done()
			for range [100]int{} {
				got := must(tokenizer.Preprocess(want.Request))
				if got.Text != want.Text || !slices.Equal(got.TokenIDs, want.IDs) || got.Constraint != nil {
					t.Errorf("got %+v, want %q", got, want.Text)
					return
				}
			}
		}()
	}
	group.Wait()
}

func TestEncodeDecodeAndRender(t *testing.T) {
	tokenizer, want := load(t, nil)
	if ids := must(tokenizer.Encode(want.Text, false)); !slices.Equal(ids, want.IDs) {
		t.Errorf("encoded as %v", ids)
	}
	if text := must(tokenizer.Decode(want.IDs, false)); text != want.Text {
		t.Errorf("decoded as %q", text)
	}
	if text := must(tokenizer.Decode(must(tokenizer.Encode("", false)), false)); text != "" {
		t.Errorf("nothing became %q", text)
	}
	var render struct {
		TokenIDs []uint32 `json:"token_ids"`
	}
	if err := json.Unmarshal(must(tokenizer.Render(want.Request)), &render); err != nil || !slices.Equal(render.TokenIDs, want.IDs) {
		t.Errorf("rendered as %v, %v", render, err)
	}
}

func TestConstraint(t *testing.T) {
	tokenizer, _ := load(t, map[string]any{"constraint_format": "json_schema"})
	request := `{"messages": [{"role": "user", "content": "hi"}], "response_format": {"type": "json_object"}}`
	got := must(tokenizer.Preprocess([]byte(request))).Constraint
	if got == nil || *got != (Constraint{"json_schema", `{"type":"object"}`}) {
		t.Errorf("got %+v", got)
	}
}

func TestReplyReadsACall(t *testing.T) {
	tokenizer, want := load(t, nil)
	reply := must(tokenizer.NewReply(want.Request))
	defer reply.Close()
	var events []Event
	for _, id := range want.Reply {
		events = append(events, must(reply.Feed([]uint32{id}))...)
	}
	joined := map[string]string{}
	for _, event := range append(events, must(reply.Finish("stop"))...) {
		joined[event.Type] += event.Text + event.Name + event.Reason
	}
	got := []string{joined["text"], joined["call_start"], joined["call_arguments"], joined["finish"]}
	if !slices.Equal(got, []string{"Voilà.", "weather", `{"z": "Oslo"}`, "tool_calls"}) {
		t.Errorf("got %q", got)
	}
}

func TestFailures(t *testing.T) {
	tokenizer, want := load(t, nil)
	_, err := tokenizer.Preprocess([]byte(`{}`))
	expectFailure(t, err, ParsingError, "messages")
	_, err = tokenizer.Preprocess([]byte(`{"a":` + strings.Repeat("[", 100_000)))
	expectFailure(t, err, ParsingError, "nested")
	_, err = tokenizer.Encode("a\x00b", false)
	expectFailure(t, err, InvalidArgument, "NUL byte")
	_, err = Load(filepath.Join(t.TempDir(), "absent"), nil)
	expectFailure(t, err, TokenizerError, "absent")
	tokenizer.Close()
	_, err = tokenizer.Preprocess(want.Request)
	expectFailure(t, err, InvalidArgument, "freed")
}
