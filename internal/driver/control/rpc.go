package control

import (
	"context"
	"encoding/json"

	"google.golang.org/grpc"
	"google.golang.org/grpc/encoding"
)

const serviceName = "stowage.local.v1.Control"

// Method is one call, with the types of its request and its answer.
type Method[Request, Answer any] string

func (m Method[Request, Answer]) path() string { return "/" + serviceName + "/" + string(m) }

// Call asks the driver at the other end of conn.
func (m Method[Request, Answer]) Call(ctx context.Context, conn grpc.ClientConnInterface, request Request) (Answer, error) {
	var answer Answer
	err := conn.Invoke(ctx, m.path(), &request, &answer, grpc.CallContentSubtype(codec{}.Name()))
	return answer, err
}

// AnsweredBy joins the method to its handler, for Register.
func (m Method[Request, Answer]) AnsweredBy(handle func(context.Context, Request) (Answer, error)) grpc.MethodDesc {
	return grpc.MethodDesc{
		MethodName: string(m),
		Handler: func(_ any, ctx context.Context, decode func(any) error, intercept grpc.UnaryServerInterceptor) (any, error) {
			var request Request
			if err := decode(&request); err != nil {
				return nil, err
			}
			info := &grpc.UnaryServerInfo{FullMethod: m.path()}
			return intercept(ctx, request, info, func(ctx context.Context, _ any) (any, error) { return handle(ctx, request) })
		},
	}
}

// Register serves the methods. The server must have a unary interceptor.
func Register(server *grpc.Server, methods ...grpc.MethodDesc) {
	server.RegisterService(&grpc.ServiceDesc{ServiceName: serviceName, Methods: methods}, nil)
}

// codec spares the project a protobuf compiler.
type codec struct{}

func init() { encoding.RegisterCodec(codec{}) }

func (codec) Name() string                          { return "json" }
func (codec) Marshal(message any) ([]byte, error)   { return json.Marshal(message) }
func (codec) Unmarshal(data []byte, into any) error { return json.Unmarshal(data, into) }
