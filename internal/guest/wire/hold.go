package wire

import "context"

// The methods by which a person is asked about something that a running command does. The guest passes the question
// on, since the host that serves a connection need not be the one that started its command.
const (
	// Hold is behind [OpenHold].
	Hold StreamMethod[HoldRequest] = "hold"
	// Questions is behind [WatchQuestions].
	Questions StreamMethod[None] = "hold.questions"
	// Asked says that a host has finished with the [Question] of this number, with or without an answer.
	Asked Method[uint64, None] = "hold.asked"
)

// A HoldRequest says that something waits for an approval.
type HoldRequest struct {
	Approval string
	Peer     int    // the port that its connection comes from; zero if that is not known
	Text     string // a sentence for [Result.Waiting]
}

// A Question asks a host to put an approval to its person.
type Question struct {
	Number   uint64
	Approval string
	Process  string // the command that waits
	Call     string // its [ExecRequest.Call]
	Command  string // its start; if it is not known which command waits, that of each that may
}

// OpenHold has the question put to the host that started the command, or if that one has gone, to the newest.
// The stream's next message is a [None], once that host has finished with it. Until then the time does not count
// against a wait for the command. Until the stream is closed, it does not count against the command's timeout.
func OpenHold(ctx context.Context, s *Session, request HoldRequest) (_ *Stream, command string, _ error) {
	stream, err := Hold.Open(ctx, s, request)
	if err != nil {
		return nil, "", err
	}
	if err := stream.recvOne(&command); err != nil {
		_ = stream.Close()
		return nil, "", err
	}
	return stream, command, nil
}

// WatchQuestions returns a stream of this host's [Question]s, which outlives ctx. Each needs an [Asked].
func WatchQuestions(ctx context.Context, s *Session) (*Stream, error) {
	return openLasting(ctx, s, Questions, None{}, &None{})
}
